"""A clip's whole sound track as training read it: downmixed and resampled by FFmpeg to 16-bit mono."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import av
import numpy as np
from av.stream import Disposition

from avlm.errors import RowError
from avlm.limits import MAX_SOUND_HOURS
from avlm.media.clip import Sound
from avlm.media.containers import is_unsupported, open_container

MIN_SECONDS = 0.05  # features are normalised over time, which takes a few of them
PARTIAL_PACKETS = 8  # a capture may begin in the middle of one, and the parser takes a few to find its footing
_UNSUPPORTED = "its sound's codec is unsupported; convert it, or set include_audio: false"


def read_sound(path: str, sampling_rate: int, seconds_in_context: float | None) -> Sound | None:
    """None if the clip has no track, or one too short to hear."""
    with open_container(path, for_frames=False) as container:
        if (stream := decodable_track(container)) is None:
            return None
        _checked_seconds(path, container, stream, seconds_in_context)
        return as_heard(_decode(container, stream), sampling_rate, seconds_in_context)


def as_heard(decoded: Iterator[av.AudioFrame], sampling_rate: int, seconds_in_context: float | None) -> Sound | None:
    """None if there is too little to hear."""
    samples = bytearray()
    # A broadcast may switch between stereo and 5.1 midway, and a resampler takes one format.
    for _, frames in groupby(decoded, lambda f: (f.format.name, f.layout.name, f.rate)):
        resampler = av.AudioResampler("s16", "mono", sampling_rate)
        for frame in chain(frames, [None]):
            for piece in resampler.resample(frame):
                samples += memoryview(piece.planes[0])[: 2 * piece.samples]
            require_within_limits(len(samples) / 2 / sampling_rate, seconds_in_context)
    if len(samples) / 2 < MIN_SECONDS * sampling_rate:
        return None
    return np.divide(np.frombuffer(samples, np.int16), 32768, dtype=np.float32)


def stated_samples(path: str, sampling_rate: int, seconds_in_context: float | None) -> int:
    """About as many as `read_sound` would give, with nothing decoded."""
    with open_container(path, for_frames=False) as container:
        if (stream := decodable_track(container)) is None:
            return 0
        seconds = _checked_seconds(path, container, stream, seconds_in_context)
    return int(seconds * sampling_rate) if seconds >= MIN_SECONDS else 0


def decode_from_start(path: str) -> Iterator[av.AudioFrame]:
    with open_container(path, for_frames=False) as container:
        if stream := decodable_track(container):
            yield from _decode(container, stream)


def sound_track(container: av.container.InputContainer) -> av.AudioStream | None:
    """The one that FFmpeg's command line took in training: by the default flag, then most channels, then the first."""

    def rank(stream: av.AudioStream) -> tuple[bool, bool, int]:
        channels = stream.codec_context.layout.nb_channels if stream.codec_context else 0
        is_empty = stream.codec_context is not None and not channels  # a broadcast may list a track and never send it
        return not is_empty, bool(stream.disposition & Disposition.default), channels

    return max(container.streams.audio, key=rank, default=None)


def decodable_track(container: av.container.InputContainer) -> av.AudioStream | None:
    stream = sound_track(container)
    if stream is not None and stream.codec_context is None:
        raise RowError(_UNSUPPORTED)
    return stream


def _checked_seconds(
    path: str, container: av.container.InputContainer, stream: av.AudioStream, seconds_in_context: float | None
) -> float:
    """The track's length by the headers. Sound that is too long is refused here, before any is decoded."""
    seconds = (container.duration or 0) / av.time_base
    if stream.duration and stream.time_base:
        seconds = float(stream.duration * stream.time_base)
    if seconds > min(seconds_in_context or math.inf, MAX_SOUND_HOURS * 3600):
        # The headers may give the pictures' length, or count a jump of the clock, so the packets must bear them out.
        with open_container(path, for_frames=False) as again:
            seconds = 0
            for packet in again.demux(again.streams[stream.index]):
                seconds += (packet.duration or 0) * float(stream.time_base or 0)
                require_within_limits(seconds, seconds_in_context)
    return seconds


def _decode(container: av.container.InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    return decode_packets(stream.codec_context, container.demux(stream), container.format.name in ("mpegts", "mpeg"))


def decode_packets(
    decoder: av.AudioCodecContext, packets: Iterable[av.Packet | None], may_begin_midway: bool
) -> Iterator[av.AudioFrame]:
    for number, packet in enumerate(packets):
        try:
            yield from decoder.decode(packet)
        except av.FFmpegError as error:
            if number >= PARTIAL_PACKETS or not may_begin_midway:
                # Damage after good packets can look like a feature that FFmpeg lacks.
                is_foreign = number == 0 and is_unsupported(error)
                raise RowError(_UNSUPPORTED if is_foreign else f"its sound is damaged ({error.strerror})") from None


def require_within_limits(seconds: float, seconds_in_context: float | None) -> None:
    if seconds_in_context and seconds > seconds_in_context:
        problem = f"its sound is longer than the {seconds_in_context:,.0f} seconds that fill the model's context"
        raise RowError(f"{problem}; set include_audio: false, or cut the clip")
    if seconds > MAX_SOUND_HOURS * 3600:
        raise RowError(f"its sound is longer than the limit of {MAX_SOUND_HOURS} hours; set include_audio: false")
