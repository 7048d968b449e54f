"""The frames of a stretch of a video file, as those of a lossless cut."""

from array import array
from collections.abc import Iterator
from fractions import Fraction
from itertools import takewhile

import av
import numpy as np

from avlm.errors import RowError
from avlm.media.clip import Clip
from avlm.media.frame_rule import FrameRule
from avlm.media.packets import HEAD_FRAMES, Integers, Packets, is_one_clock, video_stream
from avlm.media.recording import Recording
from avlm.media.stretch import Stretch
from avlm.media.timeline import Timeline
from avlm.media.video import decode_runs, demux_runs, frames_at, to_rgb


def read_frames(recording: Recording, stretch: Stretch, rule: FrameRule) -> Clip:
    stream, packets = video_stream(recording.container), list_stretch(recording, stretch)
    assert packets.times is not None
    indices, fps, ticks = packets.timeline.choose(rule)
    wanted, key_time = packets.times[packets.shown[indices]].tolist(), recording.seconds(stream, packets.times[0])

    source = recording.packets_from(stream, key_time)
    runs = demux_runs(recording.container, stream, packets.times, packets.runs_for(indices), source)
    frames = to_rgb(frames_at(wanted, decode_runs(stream, runs, set(wanted))), len(wanted))
    if frames is None:  # with gradual refresh, pictures are whole only some time after their key frame
        run = recording.packets_from(stream, key_time - float(stream.time_base or 0) / 2)
        decoded = (frame for frame in decode_runs(stream, [run], set(wanted)) if (frame.pts or 0) >= wanted[0])
        frames = to_rgb(frames_at(wanted, _up_to(wanted[-1], decoded)), len(wanted))
    if frames is None:
        raise RowError(f"the video is damaged: not all frames of {stretch} can be decoded")
    return Clip(frames, indices, fps, ticks=ticks)


def list_stretch(recording: Recording, stretch: Stretch) -> Packets:
    """The packets from the key frame before it, of which only its own frames are shown."""
    stream, head = video_stream(recording.container), recording.head
    if head.times is None:
        raise _unordered()
    start, end = stretch.bounds
    start = max(start, recording.seconds(stream, head.times[head.shown[0]]))
    clock, keys, shown, past_end = array("q"), array("q"), array("q"), 0
    for number, packet in enumerate(recording.packets_from(stream, start)):
        time, _ = recording.span(packet)
        if (past_end := past_end + 1 if time >= end else 0) > HEAD_FRAMES:
            break
        if packet.is_keyframe:
            keys.append(number)
        if start <= time < end and not packet.is_discard:
            shown.append(number)
        clock.append(packet.pts or 0)
    if not shown:
        raise stretch.empty()
    times, key_numbers, frames = np.array(clock), np.array(keys), np.array(shown)
    if not is_one_clock(times, key_numbers) or len(np.unique(times)) < len(times):
        raise _unordered()
    frames = frames[times[frames].argsort()]
    timeline = _timeline(times[frames], stream.time_base or Fraction(1), head.timeline)
    return Packets(head.first_picture, timeline, times, frames, key_numbers)


def _timeline(times: Integers, tick: Fraction, head: Timeline) -> Timeline:
    """An mp4 file states its mean rate, so a cut of one would state its own."""
    fps, steps, ticks = head.stated_fps, len(times) - 1, int(times[-1] - times[0])
    if head.form.startswith("mov") and abs(steps / fps / tick - ticks) >= 1:
        fps = float(steps / (ticks * tick))
    return Timeline.of(len(times), fps, (times - times[0]) * float(tick), head.form)


def _up_to(last_time: int, frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    return takewhile(lambda frame: (frame.pts or 0) <= last_time, frames)


def _unordered() -> RowError:
    return RowError("its frames' times repeat or run backwards, so a stretch is unclear; encode it again")
