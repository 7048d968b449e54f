"""What a video's packets tell with little decoding: its frames, their times, and which packets each depends on."""

from array import array
from contextlib import suppress
from dataclasses import dataclass

import av
import numpy as np
import numpy.typing as npt
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from avlm.errors import RowError
from avlm.media.clip import UNKNOWN_FPS, require_frames_fit
from avlm.media.pictures import Orientation, as_rgb
from avlm.media.timeline import Timeline

Integers = npt.NDArray[np.int64]

# These store each picture's time of display. For others, such as AVI, FFmpeg guesses it.
TIMED_FORMATS = ("mov", "matroska", "mpegts")
_NO_TIME = np.iinfo(np.int64).min
HEAD_FRAMES = 64  # a decoder holds back, or reorders, fewer than these


@dataclass(frozen=True)
class Packets:
    """A packet's number is its place in decoding order."""

    first_picture: av.VideoFrame  # that the decoder gave
    timeline: Timeline
    times: Integers | None  # each packet's time of display, if the file stores them and each is unique
    shown: Integers  # the packets that are frames, in order of display if there are times
    keys: Integers

    @property
    def size(self) -> tuple[int, int]:
        """Height and width, upright."""
        first = self.first_picture
        return (first.width, first.height) if Orientation.of(first).transposed else (first.height, first.width)

    def runs_for(self, frames: list[int]) -> list[range]:
        """The packets from each frame's key frame up to its own, joined where they touch."""
        assert self.times is not None
        numbers = self.shown[frames]
        keys = self.keys[np.maximum(self.times[self.keys].searchsorted(self.times[numbers], "right") - 1, 0)]
        runs: list[range] = []
        for first, last in sorted(zip(np.minimum(keys, numbers).tolist(), numbers.tolist(), strict=True)):
            if runs and first <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, last + 1))
            else:
                runs.append(range(first, last + 1))
        return runs


def list_packets(container: av.container.InputContainer, only_head: bool = False) -> Packets:
    """Headers lack the frame count or, after a cut without re-encoding, overstate it, so packets are counted."""
    stream, form = video_stream(container), container.format.name
    is_timed = form.startswith(TIMED_FORMATS)
    clock, keys, shown, head = array("q"), array("q"), array("q"), []
    for packet in (packet for packet in container.demux(stream) if packet.size):
        if packet.is_keyframe:
            keys.append(len(clock))
        if keys and not packet.is_discard:  # a capture may begin with frames whose key frame it lacks
            shown.append(len(clock))
        if keys and len(shown) <= HEAD_FRAMES:
            head.append(packet)
        time = packet.pts if is_timed else packet.dts
        clock.append(_NO_TIME if time is None else time)
        if only_head and len(shown) > HEAD_FRAMES:
            break
    if not only_head and _is_cut_short(container, stream, len(clock)):
        raise RowError(f"the file is truncated: it holds {len(clock)} of its {stream.frames} frames")
    if not shown:
        raise RowError("the video is damaged: it has no key frame" if clock else "the video has no frames")
    picture = _decode_first(stream, head[:1]) or _decode_first(stream, head)
    if picture is None:
        raise RowError("the video is damaged: its first frames can't be decoded")

    times, key_numbers, frames = np.array(clock), np.array(keys), np.array(shown)
    has_clock = is_one_clock(times, key_numbers)
    if has_clock and is_timed:
        frames = frames[times[frames].argsort(kind="stable")]
        # Frames that are shown before the first key frame may depend on what was cut away.
        if times[frames[0]] < times[keys[0]] and (first := _decode_first(stream, head)) and first.pts is not None:
            frames = frames[times[frames] >= min(first.pts, times[keys[0]])]
    average_rate = None if form == "dv" else stream.average_rate  # for raw DV, FFmpeg gives its clock's rate
    fps = float(average_rate or stream.guessed_rate or UNKNOWN_FPS)
    seconds = times[frames] * float(stream.time_base or 0) if has_clock else None
    can_seek = has_clock and is_timed and len(np.unique(times)) == len(times)
    timeline = Timeline.of(len(frames), fps, seconds, form)
    return Packets(picture, timeline, times if can_seek else None, frames, key_numbers)


def is_one_clock(times: Integers, keys: Integers) -> bool:
    """Recordings joined end to end start their times again."""
    if times.min() == _NO_TIME or (times[keys[1:]] <= times[keys[:-1]]).any():
        return False
    return bool(np.abs(times.argsort(kind="stable") - np.arange(len(times))).max() <= HEAD_FRAMES)


def video_stream(container: av.container.InputContainer) -> av.VideoStream:
    """Training's frames came from decord, which asks FFmpeg's library and not its command line."""
    has_only_covers = all(stream.disposition & Disposition.attached_pic for stream in container.streams.video)
    if container.streams.audio and has_only_covers:
        raise RowError("it holds sound and no video stream, which is unsupported as a video; give it as audio")
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream):
        raise RowError("the file has no video stream")
    if stream.codec_context is None:
        raise RowError("its video codec is unsupported; convert it to H.264")
    require_frames_fit(1, stream.codec_context.height, stream.codec_context.width)
    if not stream.codec_context.is_open:
        stream.codec_context.thread_count = 1  # clips are decoded side by side instead
    return stream


def _decode_first(stream: av.VideoStream, packets: list[av.Packet]) -> av.VideoFrame | None:
    stream.codec_context.flush_buffers()
    for packet in (*packets, None):
        with suppress(av.InvalidDataError):
            for frame in stream.codec_context.decode(packet):
                as_rgb(frame, (16, 16), VideoReformatter())  # so that a check meets unsupported colours too
                return frame
    return None


def _is_cut_short(container: av.container.InputContainer, stream: av.VideoStream, stored: int) -> bool:
    if stored >= stream.frames:
        return False
    # An edit list, or AVI's empty frames, also leave fewer packets than the header counts, but all that it indexes.
    entries, size = stream.index_entries, container.size or 0
    return not len(entries) or entries[-1].pos + entries[-1].size > size or stored < len(entries)
