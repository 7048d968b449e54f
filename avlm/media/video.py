"""The two video decoders. Each returns the frames that the frame rule picks."""

from collections.abc import Callable, Iterator
from itertools import dropwhile
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from avlm.errors import RowError
from avlm.media.clip import UNKNOWN_FPS, Clip, Frames, require_frames_fit
from avlm.media.containers import open_container
from avlm.media.frame_rule import FrameRule
from avlm.media.packets import Integers, Packets, list_packets, quarter_turns, video_stream

SEEK_PAST_PACKETS = 300  # fewer are quicker read than sought past
SEEK_MARGIN_SECONDS = 1  # some formats seek by the time of decoding, and none may land after the key frame


class Choice(NamedTuple):
    indices: list[int]
    fps: float
    ticks: list[int] | None


def choose_frames(packets: Packets, rule: FrameRule) -> Choice:
    fps = packets.stated_fps if rule.legacy else packets.mean_fps
    indices = rule.indices(len(packets.shown), fps)
    require_frames_fit(len(indices), *packets.size)
    return Choice(indices, fps, None if rule.legacy else _ticks(packets, indices, fps))


def _ticks(packets: Packets, indices: list[int], fps: float) -> list[int] | None:
    """None if the indices tell the time to within a frame: those are what training gave the model."""
    if packets.seconds is None:
        return None
    ticks = packets.seconds[indices] * fps
    return ticks.round().astype(int).tolist() if np.abs(ticks - indices).max() > 1 else None


def read_with_pyav(path: str, rule: FrameRule) -> Clip:
    with open_container(path, for_frames=False) as container:
        packets = list_packets(container)
    wanted, fps, ticks = choose_frames(packets, rule)
    frames = _to_rgb(_by_time(path, packets, wanted), len(wanted))
    if frames is None:
        frames = _to_rgb(_by_counting(path, wanted), len(wanted))
    if frames is None:
        raise RowError(f"the video is damaged: it lists {len(packets.shown)} frames, and not all can be decoded")
    return Clip(frames, wanted, fps, ticks=ticks)


def _by_time(path: str, packets: Packets, wanted: list[int]) -> Iterator[av.VideoFrame]:
    """Decodes only what the wanted frames depend on. Ends early if the stream doesn't bear its packets out."""
    if packets.times is None:
        return
    times = packets.times[packets.shown[wanted]].tolist()
    found = 0
    try:
        for frame in _decode_some(path, packets.times, packets.runs_for(wanted), set(times)):
            if frame.is_corrupt:
                return
            if found < len(times) and frame.pts == times[found]:
                found += 1
                yield frame
    except av.FFmpegError:
        return


def _decode_some(path: str, times: Integers, runs: list[range], wanted: set[int]) -> Iterator[av.VideoFrame]:
    with open_container(path) as container:
        stream = video_stream(container)
        decoder, source, position = stream.codec_context, container.demux(stream), 0
        for run in runs:
            start = int(times[run.start])
            if run.start - position > SEEK_PAST_PACKETS and stream.time_base:
                container.seek(max(start - int(SEEK_MARGIN_SECONDS / stream.time_base), int(times[0])), stream=stream)
                source = container.demux(stream)
            packets = (packet for packet in dropwhile(lambda packet: packet.pts != start, source) if packet.size)  # noqa: B023
            for _, packet in zip(run, packets, strict=False):
                # In HEVC, a picture marked as no reference may still serve a higher temporal layer.
                if decoder.name == "h264":
                    decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                yield from decoder.decode(packet)
            yield from decoder.decode(None)
            decoder.flush_buffers()
            position = run.stop


def _by_counting(path: str, wanted: list[int]) -> Iterator[av.VideoFrame]:
    indices = set(wanted)
    with open_container(path) as container:
        stream = video_stream(container)
        packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        for index, frame in enumerate(frame for packet in packets for frame in stream.codec_context.decode(packet)):
            if frame.is_corrupt:
                raise RowError(f"frame {index} is damaged")
            if index in indices:
                yield frame


def _to_rgb(frames: Iterator[av.VideoFrame], count: int) -> Frames | None:
    """None if there are fewer than `count`."""
    converter = VideoReformatter()
    pictures, size, turns, filled = None, None, 0, 0
    for frame in frames:
        if size is None:  # a stream may change size midway
            size, turns = (frame.width, frame.height), quarter_turns(frame)
            require_frames_fit(count, frame.height, frame.width)
        upright = np.rot90(converter.reformat(frame, *size, format="rgb24", threads=1).to_ndarray(), turns)
        if pictures is None:
            pictures = np.empty((count, *upright.shape), dtype=np.uint8)
        pictures[filled] = upright
        filled += 1
    return pictures if filled == count else None


def read_with_decord(path: str, rule: FrameRule) -> Clip:
    import decord

    # decord would open a playlist, and its own errors name no cause.
    with open_container(path, for_frames=False) as container:
        packets = list_packets(container)
    reader = decord.VideoReader(path, num_threads=1)
    fps = float(reader.get_avg_fps()) or UNKNOWN_FPS
    wanted = rule.indices(len(reader), fps)
    require_frames_fit(len(wanted), *packets.size)
    ticks = _ticks(packets, wanted, fps) if len(reader) == len(packets.shown) and not rule.legacy else None
    return Clip(reader.get_batch(wanted).asnumpy(), wanted, fps, ticks=ticks)


DECODERS: dict[str, Callable[[str, FrameRule], Clip]] = {"pyav": read_with_pyav, "decord": read_with_decord}
