"""The two video decoders. Each returns the frames that the frame rule picks."""

from collections.abc import Callable, Iterator

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from avlm.errors import RowError
from avlm.media.clip import UNKNOWN_FPS, Clip, Frames
from avlm.media.containers import open_container
from avlm.media.frame_rule import FrameRule
from avlm.media.packets import Packets, list_packets, video_stream


def read_with_pyav(path: str, rule: FrameRule) -> Clip:
    packets = list_packets(path)
    wanted = rule.indices(len(packets.shown), packets.fps)
    frames = _to_rgb(_by_time(path, packets, wanted), len(wanted)) if packets.has_times else None
    if frames is None:
        frames = _to_rgb(_by_counting(path, wanted), len(wanted))
    if frames is None:
        raise RowError(f"the video lists {len(packets.shown)} frames, but not all of them can be decoded")
    return Clip(frames, wanted, packets.fps)


def _by_time(path: str, packets: Packets, wanted: list[int]) -> Iterator[av.VideoFrame]:
    """Decodes only what the wanted frames depend on. Ends early if the stream doesn't bear its packets out."""
    times = [packets.shown[index][0] for index in wanted]
    found = 0
    try:
        for frame in _decode_some(path, packets.needed_for(wanted), set(times)):
            if frame.is_corrupt:
                return
            if found < len(times) and frame.pts == times[found]:
                found += 1
                yield frame
    except av.InvalidDataError:
        return


def _decode_some(path: str, needed: bytearray, times: set[int]) -> Iterator[av.VideoFrame]:
    with open_container(path) as container:
        stream = video_stream(container)
        decoder = stream.codec_context
        decoder.thread_count = 1  # clips are decoded side by side instead
        for number, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
            if not needed[number]:
                continue
            # In HEVC, a picture marked as no reference may still serve a higher temporal layer.
            if decoder.name == "h264":
                decoder.skip_frame = "DEFAULT" if packet.pts in times else "NONREF"
            yield from decoder.decode(packet)
            if number + 1 == len(needed) or not needed[number + 1]:
                yield from decoder.decode(None)
                decoder.flush_buffers()


def _by_counting(path: str, wanted: list[int]) -> Iterator[av.VideoFrame]:
    indices = set(wanted)
    with open_container(path) as container:
        stream = video_stream(container)
        stream.codec_context.thread_count = 1
        for index, frame in enumerate(container.decode(stream)):
            if frame.is_corrupt:
                raise RowError(f"frame {index} is damaged")
            if index in indices:
                yield frame


def _to_rgb(frames: Iterator[av.VideoFrame], count: int) -> Frames | None:
    """None if there are fewer than `count`."""
    converter = VideoReformatter()
    pictures, size, filled = None, None, 0
    for frame in frames:
        size = size or (frame.width, frame.height)  # a stream may change size midway
        rgb = converter.reformat(frame, *size, format="rgb24", threads=1).to_ndarray()
        upright = np.rot90(rgb, round(frame.rotation / 90))
        if pictures is None:
            pictures = np.empty((count, *upright.shape), dtype=np.uint8)
        pictures[filled] = upright
        filled += 1
    return pictures if filled == count else None


def read_with_decord(path: str, rule: FrameRule) -> Clip:
    import decord

    list_packets(path)  # decord would open a playlist, and its own errors name no cause
    reader = decord.VideoReader(path, num_threads=1)
    fps = float(reader.get_avg_fps()) or UNKNOWN_FPS
    wanted = rule.indices(len(reader), fps)
    return Clip(reader.get_batch(wanted).asnumpy(), wanted, fps)


DECODERS: dict[str, Callable[[str, FrameRule], Clip]] = {"pyav": read_with_pyav, "decord": read_with_decord}
