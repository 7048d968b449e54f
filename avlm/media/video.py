"""The two video decoders. Each reads only the frames that the frame rule picks."""

from collections.abc import Callable

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from avlm.errors import RowError
from avlm.media.clip import UNKNOWN_FPS, Clip
from avlm.media.containers import open_container
from avlm.media.frame_rule import FrameRule


def read_with_pyav(path: str, rule: FrameRule) -> Clip:
    frame_count, fps = _measure(path)
    wanted = rule.indices(frame_count, fps)
    converter = VideoReformatter()
    frames, size, found = None, None, 0
    with open_container(path) as container:
        stream = _video_stream(container)
        stream.thread_count = 1  # clips are decoded side by side instead
        for index, frame in enumerate(container.decode(stream)):
            if frame.is_corrupt:
                raise RowError(f"frame {index} is damaged")
            if index != wanted[found]:
                continue
            size = size or (frame.width, frame.height)  # a stream may change size midway
            rgb = converter.reformat(frame, *size, format="rgb24", threads=1).to_ndarray()
            upright = np.rot90(rgb, round(frame.rotation / 90))
            if frames is None:
                frames = np.empty((len(wanted), *upright.shape), dtype=np.uint8)
            frames[found] = upright
            found += 1
            if found == len(wanted):
                return Clip(frames, wanted, fps)
    raise RowError(f"the video ends before frame {wanted[found]} of the {frame_count} that it lists")


def _measure(path: str) -> tuple[int, float]:
    """Frame count and mean rate. Headers lack the count or, after a cut without re-encoding, overstate it."""
    with open_container(path) as container:
        stream = _video_stream(container)
        stored = shown = 0
        for packet in container.demux(stream):
            stored += packet.size > 0
            shown += packet.size > 0 and not packet.is_discard
        if _is_cut_short(container, stream, stored):
            raise RowError(f"the file is truncated: it holds {stored} of its {stream.frames} frames")
        if not shown:
            raise RowError("the video stream has no frames")
        return shown, float(stream.average_rate or stream.guessed_rate or UNKNOWN_FPS)


def _is_cut_short(container: av.container.InputContainer, stream: av.VideoStream, stored: int) -> bool:
    if stored >= stream.frames:
        return False
    # An edit list, or AVI's empty frames, also leave fewer packets than the header counts, but within the file.
    entries = stream.index_entries
    return not len(entries) or entries[-1].pos + entries[-1].size > container.size or stored < len(entries)


def _video_stream(container: av.container.InputContainer) -> av.VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream):
        raise RowError("the file has no video stream")
    return stream


def read_with_decord(path: str, rule: FrameRule) -> Clip:
    import decord

    _measure(path)  # decord opens playlists, and its own errors name no cause
    reader = decord.VideoReader(path, num_threads=1)
    fps = float(reader.get_avg_fps()) or UNKNOWN_FPS
    wanted = rule.indices(len(reader), fps)
    return Clip(reader.get_batch(wanted).asnumpy(), wanted, fps)


DECODERS: dict[str, Callable[[str, FrameRule], Clip]] = {"pyav": read_with_pyav, "decord": read_with_decord}
