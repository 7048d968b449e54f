"""What a video's packets tell without decoding them: its frames, their order, and which ones a frame depends on."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field

import av

from avlm.errors import RowError
from avlm.media.clip import UNKNOWN_FPS
from avlm.media.containers import open_container

# These store each picture's time of display. For others, such as AVI, FFmpeg guesses it.
_TIMED_FORMATS = ("mov", "matroska", "mpegts")


@dataclass
class Packets:
    """A packet's number is its place in decoding order."""

    fps: float
    has_times: bool
    stored: int = 0
    shown: list[tuple[int, int]] = field(default_factory=list)  # time and number, in order of display if has_times
    key_times: "array[int]" = field(default_factory=lambda: array("q"))
    key_numbers: "array[int]" = field(default_factory=lambda: array("q"))

    def needed_for(self, frames: list[int]) -> bytearray:
        """A flag for each packet: those from each frame's key frame up to its own."""
        needed = bytearray(self.stored)
        for frame in frames:
            time, number = self.shown[frame]
            key = bisect_right(self.key_times, time) - 1
            first = min(number, self.key_numbers[key]) if key >= 0 else 0
            needed[first : number + 1] = b"\1" * (number + 1 - first)
        return needed


def list_packets(path: str) -> Packets:
    """Headers lack the frame count or, after a cut without re-encoding, overstate it, so packets are counted."""
    with open_container(path) as container:
        stream = video_stream(container)
        fps = float(stream.average_rate or stream.guessed_rate or UNKNOWN_FPS)
        packets = Packets(fps, has_times=container.format.name.startswith(_TIMED_FORMATS))
        for packet in container.demux(stream):
            if not packet.size:
                continue
            packets.has_times &= packet.pts is not None
            if packet.is_keyframe:
                packets.key_times.append(packet.pts or 0)
                packets.key_numbers.append(packets.stored)
            if not packet.is_discard:
                packets.shown.append((packet.pts or 0, packets.stored))
            packets.stored += 1
        if _is_cut_short(container, stream, packets.stored):
            raise RowError(f"the file is truncated: it holds {packets.stored} of its {stream.frames} frames")
    if not packets.shown:
        raise RowError("the video stream has no frames")
    # Recordings joined end to end repeat their times or start them again.
    packets.has_times &= len(dict(packets.shown)) == len(packets.shown)
    packets.has_times &= list(packets.key_times) == sorted(packets.key_times)
    if packets.has_times:
        packets.shown.sort()
    return packets


def video_stream(container: av.container.InputContainer) -> av.VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream):
        raise RowError("the file has no video stream")
    return stream


def _is_cut_short(container: av.container.InputContainer, stream: av.VideoStream, stored: int) -> bool:
    if stored >= stream.frames:
        return False
    # An edit list, or AVI's empty frames, also leave fewer packets than the header counts, but all that it indexes.
    entries, size = stream.index_entries, container.size or 0
    return not len(entries) or entries[-1].pos + entries[-1].size > size or stored < len(entries)
