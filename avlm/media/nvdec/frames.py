"""Reads a clip as a CPU worker does, but for the decoding of its pictures."""

from functools import partial

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from avlm.media.clip import Clip, MediaOptions, require_frames_fit
from avlm.media.containers import open_container
from avlm.media.frame_rule import FrameRule
from avlm.media.nvdec import MAX_CODED_PIXELS, DeclinedError, require
from avlm.media.nvdec.bitstream import Bitstream
from avlm.media.nvdec.decoder import Decode
from avlm.media.packets import Packets, video_stream
from avlm.media.pictures import Orientation, as_rgb
from avlm.media.reader import read_clip, usable_file
from avlm.media.video import demux_runs


def read_clip_with(decode: Decode, path: str, options: MediaOptions) -> Clip:
    """An error is no verdict on the clip."""
    with usable_file(path) as spelt, open_container(spelt, for_frames=False) as container:
        codec = video_stream(container).codec_context  # these are told before any work is spent
        require(codec.name == "h264", "it is not H.264")
        require(codec.width * codec.height <= MAX_CODED_PIXELS, "its frames are too large")
    return read_clip(path, options, partial(_read_video, decode))


def _read_video(decode: Decode, path: str, packets: Packets, rule: FrameRule) -> Clip:
    if packets.times is None:
        raise DeclinedError("its packets have no times of their own")
    choice = packets.timeline.choose(rule)
    require_frames_fit(len(choice.indices), *packets.size)
    canvas = _Canvas(packets.first_picture, packets.times[packets.shown[choice.indices]].tolist(), packets.size)
    with open_container(path, for_frames=False) as container:
        stream = video_stream(container)
        bitstream = Bitstream(stream.codec_context.extradata or b"")
        for run in demux_runs(container, stream, packets.times, packets.runs_for(choice.indices)):
            decode(bitstream.pictures(run, canvas.missing), canvas.size, canvas.draw)
    require(not canvas.missing, "a frame is missing")
    return Clip(canvas.frames, choice.indices, choice.fps, ticks=choice.ticks, is_from_gpu=True)


class _Canvas:
    """Copies each picture over the first one, which the CPU decoded. So it goes to RGB with all of the CPU's tags."""

    def __init__(self, first: av.VideoFrame, times: list[int], upright_size: tuple[int, int]) -> None:
        require(first.format.name in ("yuv420p", "yuvj420p"), "it is not plain 8-bit 4:2:0")
        require(not first.interlaced_frame, "it is interlaced")
        require(first.pts == times[0] and not first.is_corrupt, "its first picture is in doubt")
        self.size, self.missing = (first.width, first.height), {time: place for place, time in enumerate(times)}
        self.frames = np.empty((len(times), *upright_size, 3), np.uint8)
        self._frame, self._orientation, self._converter = first, Orientation.of(first), VideoReformatter()
        self._planes = [
            np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
            for plane in first.planes
        ]
        self._first_planes = [plane.copy() for plane in self._planes]

    def draw(self, time: int, luma: np.ndarray, chroma: np.ndarray) -> None:
        for plane, source in zip(self._planes, (luma, chroma[:, ::2], chroma[:, 1::2]), strict=True):
            plane[:] = source[: plane.shape[0], : plane.shape[1]]
        if (place := self.missing.pop(time)) == 0:
            require(all(map(np.array_equal, self._planes, self._first_planes)), "its first picture is not the CPU's")
        self.frames[place] = self._orientation.apply(as_rgb(self._frame, self.size, self._converter))
