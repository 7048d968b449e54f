"""A long file that is read in stretches. It stays open between them, so FFmpeg reads its index once and seeks by it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import chain, dropwhile, pairwise
from pathlib import Path
from typing import NamedTuple

import av

from avlm.errors import RowError
from avlm.media.audio import decode_from_start
from avlm.media.containers import length_of, open_container
from avlm.media.packets import TIMED_FORMATS, Packets, list_packets
from avlm.media.stretch import Stretch
from avlm.media.timeline import BROADCAST_JUMP_SECONDS

KEPT_OPEN = 4  # files in a process: a row may show several cameras
_SOUND_FORMATS = ("wav", "w64", "aiff", "flac", "mp3", "aac", "ogg")  # whose times hold after a seek
_LATEST_SECONDS = 1e9  # FFmpeg's times have 64 bits


class _Version(NamedTuple):
    """A file that is replaced or written to becomes another."""

    path: str
    inode: int
    size: int
    changed: int


_open: dict[_Version, "Recording"] = {}  # those that nobody reads, the latest last


class Recording:
    """Its times are seconds from its beginning, where the first of its streams starts, as a player shows them."""

    def __init__(self, path: str) -> None:
        self.path, self.container = path, open_container(path)
        streams = (*self.container.streams.video, *self.container.streams.audio)
        starts = [s.start_time * s.time_base for s in streams if s.start_time is not None and s.time_base]
        self._origin = float(min(starts, default=0))

    @cached_property
    def head(self) -> Packets:
        """The video's first frames."""
        with open_container(self.path, for_frames=False) as container:
            return list_packets(container, only_head=True)

    @cached_property
    def sound_head(self) -> av.AudioFrame | None:
        return next(decode_from_start(self.path), None)

    def seconds(self, stream: av.stream.Stream, time: int) -> float:
        assert stream.time_base
        return time * stream.time_base.numerator / stream.time_base.denominator - self._origin

    def span(self, packet: av.Packet) -> tuple[float, float]:
        if packet.pts is None:
            raise RowError("some of its packets have no times, so a stretch can't be found; convert it to mp4")
        return self.seconds(packet.stream, packet.pts), self.seconds(packet.stream, packet.pts + (packet.duration or 0))

    def packets_from(self, stream: av.stream.Stream, seconds: float) -> Iterator[av.Packet]:
        """From a key frame that is shown by then, or else from the stream's first.

        A seek may land too late: it can go by the time of decoding, by another stream, or by no index at all.
        """
        seconds, margin = min(seconds, _LATEST_SECONDS), 0.0
        while True:
            first, rest = self._seek(stream, seconds - margin)
            if seconds - margin < -1 or (first and self.span(first)[0] <= seconds):
                return chain([first], rest) if first else rest
            margin = 2 * margin + 1

    def _seek(self, stream: av.stream.Stream, seconds: float) -> tuple[av.Packet | None, Iterator[av.Packet]]:
        with suppress(av.PermissionError):  # FFmpeg's answer to a time that the file doesn't have
            self.container.seek(int((self._origin + seconds) * av.time_base))
            packets = (packet for packet in self.container.demux(stream) if packet.size)
            return next(dropwhile(lambda p: not p.is_keyframe or p.pts is None, packets), None), packets
        return None, iter(())

    def require_holds(self, stretch: Stretch, stream: av.VideoStream | av.AudioStream) -> None:
        """By the packets, since headers may only guess the length, or give the longest stream's."""
        self._require_seekable(stream)
        length = 0.0
        for packet in self.packets_from(stream, stretch.must_pass):
            if not packet.is_discard and (length := max(length, self.span(packet)[1])) > stretch.must_pass:
                return
        length = length or length_of(self.path) or 0  # an edit list may hide all the packets that were read
        raise stretch.outside("sound" if stream.type == "audio" else "video", length)

    def _require_seekable(self, stream: av.VideoStream | av.AudioStream) -> None:
        form = self.container.format.name
        if not form.startswith(TIMED_FORMATS + _SOUND_FORMATS if stream.type == "audio" else TIMED_FORMATS):
            raise RowError(f"a stretch of its format ({form}) is unsupported; convert it to mp4")
        if form == "mpegts" and not _has_one_clock(_version(self.path), stream.index):
            raise RowError("its clock jumps or starts again, so the times of a stretch are unclear; convert it to mp4")
        if form.startswith("mov") and self._is_spliced:
            raise RowError("a stretch of an edit list of several parts is unsupported; export it as one plain video")

    @cached_property
    def _is_spliced(self) -> bool:
        """FFmpeg's index then runs back at each part, and a seek may land in the wrong one."""
        streams = (*self.container.streams.video, *self.container.streams.audio)
        steps = (pairwise(entry.timestamp for entry in stream.index_entries) for stream in streams)
        return any(later < earlier for earlier, later in chain.from_iterable(steps))


@contextmanager
def open_recording(path: str) -> Iterator[Recording]:
    """Nobody else reads it meanwhile."""
    version = _version(path)
    recording = _open.pop(version, None) or Recording(path)
    try:
        yield recording
    finally:
        _open[version] = recording
        for stale in list(_open)[:-KEPT_OPEN]:
            _open.pop(stale).container.close()


def _version(path: str) -> _Version:
    status = Path(path).stat()
    return _Version(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(1024)
def _has_one_clock(version: _Version, stream_index: int) -> bool:
    """MPEG-TS has no index, and a seek trusts its times to rise. Those of joined recordings don't."""
    with open_container(version.path) as container:
        stream, last = container.streams[stream_index], None
        longest_step = BROADCAST_JUMP_SECONDS / float(stream.time_base or 1)
        for time in (packet.dts for packet in container.demux(stream) if packet.dts is not None):
            if last is not None and not 0 <= time - last <= longest_step:
                return False
            last = time
    return True
