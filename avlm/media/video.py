"""The two video decoders. Each returns the frames that the frame rule picks."""

from collections.abc import Callable, Iterable, Iterator
from itertools import dropwhile, islice
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from avlm.errors import RowError
from avlm.media.clip import UNKNOWN_FPS, Clip, Frames, require_frames_fit
from avlm.media.containers import open_container
from avlm.media.frame_rule import FrameRule
from avlm.media.packets import Integers, Packets, video_stream
from avlm.media.pictures import Orientation, as_rgb
from avlm.media.timeline import Choice, Timeline

VideoDecoder = Callable[[str, Packets, FrameRule], Clip]

SEEK_PAST_PACKETS = 300  # fewer are quicker read than sought past
SEEK_MARGIN_SECONDS = 1  # some formats seek by the time of decoding, and none may land after the key frame


def read_with_pyav(path: str, packets: Packets, rule: FrameRule) -> Clip:
    choice = packets.timeline.choose(rule)
    decoded: list[float | None] = []
    frames = to_rgb(_by_time(path, packets, choice.indices), len(choice.indices))
    if frames is None:
        frames = to_rgb(_by_counting(path, choice.indices, decoded), len(choice.indices))
    if frames is None and decoded:  # a packet may give no picture, as VP8's hidden frames and a cut's first do
        choice = packets.timeline.as_decoded(decoded).choose(rule)
        frames = to_rgb(_by_counting(path, choice.indices, []), len(choice.indices))
    if frames is None:
        raise RowError(f"the video is damaged: it lists {len(packets.shown)} frames, and not all can be decoded")
    return Clip(frames, choice.indices, choice.fps, ticks=choice.ticks)


def _by_time(path: str, packets: Packets, wanted: list[int]) -> Iterator[av.VideoFrame]:
    """Decodes only what the wanted frames depend on. Ends early if the stream doesn't bear its packets out."""
    if packets.times is None:
        return
    times = packets.times[packets.shown[wanted]].tolist()
    yield from frames_at(times, _decode_some(path, packets.times, packets.runs_for(wanted), set(times)))


def frames_at(times: list[int], decoded: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Ends early at any damage."""
    found = 0
    try:
        for frame in decoded:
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
        yield from decode_runs(stream, demux_runs(container, stream, times, runs), wanted)


def decode_runs(
    stream: av.VideoStream, runs: Iterable[Iterator[av.Packet]], wanted: set[int]
) -> Iterator[av.VideoFrame]:
    """The frames with the wanted times, among others."""
    decoder = stream.codec_context
    for run in runs:
        for packet in run:
            # In HEVC, a picture marked as no reference may still serve a higher temporal layer.
            if decoder.name == "h264":
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from decoder.decode(packet)
        yield from decoder.decode(None)
        decoder.flush_buffers()


def demux_runs(
    container: av.container.InputContainer,
    stream: av.VideoStream,
    times: Integers,
    runs: list[range],
    source: Iterator[av.Packet] | None = None,
) -> Iterator[Iterator[av.Packet]]:
    """Each run's packets, which must be read before the next run is asked for.

    `source` gives the packets that `times` lists, if those don't begin with the file.
    """
    source, position = source or container.demux(stream), 0
    for run in runs:
        start = int(times[run.start])
        if run.start - position > SEEK_PAST_PACKETS and stream.time_base:
            container.seek(max(start - int(SEEK_MARGIN_SECONDS / stream.time_base), int(times[0])), stream=stream)
            source = container.demux(stream)
        yield islice(_packets_from(start, source), len(run))
        position = run.stop


def _packets_from(time: int, source: Iterator[av.Packet]) -> Iterator[av.Packet]:
    return (packet for packet in dropwhile(lambda packet: packet.pts != time, source) if packet.size)


def _by_counting(path: str, wanted: list[int], decoded: list[float | None]) -> Iterator[av.VideoFrame]:
    """Decodes every frame, and notes its time in `decoded`."""
    indices = set(wanted)
    with open_container(path) as container:
        stream = video_stream(container)
        packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        for index, frame in enumerate(frame for packet in packets for frame in stream.codec_context.decode(packet)):
            if frame.is_corrupt:
                raise RowError(f"frame {index} is damaged")
            decoded.append(frame.time)
            if index in indices:
                yield frame


def to_rgb(frames: Iterator[av.VideoFrame], count: int) -> Frames | None:
    """None if there are fewer than `count`."""
    converter = VideoReformatter()
    pictures, size, orientation, filled = None, None, Orientation(), 0
    for frame in frames:
        if size is None:  # a stream may change size midway
            size, orientation = (frame.width, frame.height), Orientation.of(frame)
            require_frames_fit(count, frame.height, frame.width)
        upright = orientation.apply(as_rgb(frame, size, converter))
        if pictures is None:
            pictures = np.empty((count, *upright.shape), dtype=np.uint8)
        pictures[filled] = upright
        filled += 1
    return pictures if filled == count else None


def read_with_decord(path: str, packets: Packets, rule: FrameRule) -> Clip:
    reader = open_with_decord(path)
    wanted, fps, ticks = choose_with_decord(reader, packets.timeline, rule)
    require_frames_fit(len(wanted), *packets.size)
    return Clip(reader.get_batch(wanted).asnumpy(), wanted, fps, ticks=ticks)


def open_with_decord(path: str) -> Any:
    import decord

    return decord.VideoReader(path, num_threads=1)


def choose_with_decord(reader: Any, timeline: Timeline, rule: FrameRule) -> Choice:
    """By decord's own count and rate. The timeline's times hold only if it counts the same frames."""
    fps = float(reader.get_avg_fps()) or UNKNOWN_FPS
    wanted = rule.indices(len(reader), fps)
    has_times = len(reader) == timeline.frames and rule.uses_true_times
    return Choice(wanted, fps, timeline.ticks(wanted, fps) if has_times else None)


DECODERS = {"pyav": read_with_pyav, "decord": read_with_decord}
