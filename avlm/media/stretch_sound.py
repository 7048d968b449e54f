"""The sound of a stretch of a file, as that of a lossless cut: it is cut first, and resampled afterwards."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, pairwise, takewhile
from typing import NamedTuple

import av

from avlm.media.audio import (
    MIN_SECONDS,
    as_heard,
    decodable_track,
    decode_from_start,
    decode_packets,
    require_within_limits,
)
from avlm.media.clip import Sound
from avlm.media.recording import Recording
from avlm.media.stretch import Stretch

PRE_ROLL_SECONDS = 1  # a decoder's output depends on the packets before
_DRIFT_SECONDS = 0.00025  # FFmpeg adds up rounded durations for the packets that MPEG-TS gives no time


class _Placed(NamedTuple):
    time: float
    frame: av.AudioFrame

    @property
    def end(self) -> float:
        return self.time + self.frame.samples / self.frame.rate


def read_sound(recording: Recording, stretch: Stretch, rate: int, seconds_in_context: float | None) -> Sound | None:
    """None if the file has no track, or the stretch too little of it to hear."""
    if (track := decodable_track(recording.container)) is None:
        return None
    _checked_seconds(recording, track, stretch, seconds_in_context)
    return as_heard(_cut(_decode(recording, track, stretch), stretch), rate, seconds_in_context)


def stated_samples(recording: Recording, stretch: Stretch, rate: int, seconds_in_context: float | None) -> int:
    """About as many as `read_sound` would give, with nothing decoded."""
    track = decodable_track(recording.container)
    seconds = _checked_seconds(recording, track, stretch, seconds_in_context) if track else 0
    return round(seconds * rate) if seconds >= MIN_SECONDS else 0


def _checked_seconds(
    recording: Recording, track: av.AudioStream, stretch: Stretch, seconds_in_context: float | None
) -> float:
    """Sound that is too long is refused here, before any is decoded."""
    seconds = 0.0
    spans = map(recording.span, recording.packets_from(track, stretch.start))
    for (start, end), (next_start, _) in pairwise(chain(spans, [(0, 0)])):
        if start >= stretch.end:
            break
        end = end if end > start else next_start  # FFmpeg knows no durations for a track that begins deep in the file
        seconds += max(0, min(end, stretch.end) - max(start, stretch.start))
        require_within_limits(round(seconds, 3), seconds_in_context)
    return seconds


def _decode(recording: Recording, track: av.AudioStream, stretch: Stretch) -> Iterator[_Placed]:
    """With a new decoder from a fixed place, so that nothing depends on which stretches were read before."""
    first, begin = recording.sound_head, stretch.start - PRE_ROLL_SECONDS
    if first is None:
        return
    head = _Placed(recording.seconds(track, first.pts or 0), first)
    if begin <= head.end:  # only a file that is read from its start drops all of the encoder's delay
        yield from _placed(recording, track, head, decode_from_start(recording.path))
        return
    packets = dropwhile(lambda packet: recording.span(packet)[1] < begin, recording.packets_from(track, begin))
    with av.open(io.BytesIO(), "w", "null") as nowhere:  # PyAV's only way to copy all of a codec's parameters
        decoder = nowhere.add_stream_from_template(track, opaque=True).codec_context
        yield from _placed(recording, track, head, decode_packets(decoder, chain(packets, [None]), True))


def _placed(
    recording: Recording, track: av.AudioStream, head: _Placed, frames: Iterable[av.AudioFrame]
) -> Iterator[_Placed]:
    """Stored times are rounded, in Matroska to milliseconds, so a frame goes where counting would put it, if near."""
    slack, end = max(1.5 * float(track.time_base or 0), _DRIFT_SECONDS), head.time
    for frame in frames:
        stated, length = end if frame.pts is None else recording.seconds(track, frame.pts), frame.samples / frame.rate
        in_step = head.end + round((stated - head.end) / length) * length
        placed = _Placed(next((time for time in (end, in_step) if abs(time - stated) <= slack), stated), frame)
        end = placed.end
        yield placed


def _cut(decoded: Iterator[_Placed], stretch: Stretch) -> Iterator[av.AudioFrame]:
    for time, frame in takewhile(lambda placed: placed.time < stretch.end, decoded):
        within = stretch.among(frame.samples, frame.rate, time)
        if within == slice(0, frame.samples):
            yield frame
        elif within.start < within.stop:
            yield _part(frame, within)


def _part(frame: av.AudioFrame, within: slice) -> av.AudioFrame:
    part = av.AudioFrame(frame.format.name, frame.layout, within.stop - within.start)
    part.sample_rate = frame.rate
    width = frame.format.bytes * (1 if frame.format.is_planar else frame.layout.nb_channels)
    for source, target in zip(frame.planes, part.planes, strict=True):
        memoryview(target)[: width * part.samples] = memoryview(source)[width * within.start : width * within.stop]
    return part
