"""A clip's whole sound track as training read it: downmixed and resampled by FFmpeg to 16-bit mono."""

from collections.abc import Iterator
from itertools import chain, groupby

import av
import numpy as np

from avlm.errors import RowError
from avlm.limits import MAX_SOUND_HOURS
from avlm.media.clip import Sound
from avlm.media.containers import open_container

MIN_SECONDS = 0.05  # features are normalised over time, which takes a few of them
PARTIAL_PACKETS = 8  # a capture may begin in the middle of one, and the parser takes a few to find its footing


def read_sound(path: str, sampling_rate: int) -> Sound | None:
    """None if the clip has no track, or one too short to hear."""
    samples = bytearray()
    with open_container(path, for_frames=False) as container:
        if (stream := _audio_stream(container)) is None:
            return None
        # A broadcast may switch between stereo and 5.1 midway, and a resampler takes one format.
        for _, frames in groupby(_decode(container, stream), lambda f: (f.format.name, f.layout.name, f.rate)):
            resampler = av.AudioResampler("s16", "mono", sampling_rate)
            for frame in chain(frames, [None]):
                for piece in resampler.resample(frame):
                    samples += memoryview(piece.planes[0])[: 2 * piece.samples]
                _require_within_limit(len(samples) / 2 / sampling_rate)
    if len(samples) / 2 < MIN_SECONDS * sampling_rate:
        return None
    return np.divide(np.frombuffer(samples, np.int16), 32768, dtype=np.float32)


def stated_samples(container: av.container.InputContainer, sampling_rate: int) -> int:
    """About as many as `read_sound` would give, by the file's headers."""
    if (stream := _audio_stream(container)) is None:
        return 0
    seconds = (container.duration or 0) / av.time_base
    if stream.duration and stream.time_base:
        seconds = float(stream.duration * stream.time_base)
    _require_within_limit(seconds)
    return int(seconds * sampling_rate) if seconds >= MIN_SECONDS else 0


def _audio_stream(container: av.container.InputContainer) -> av.AudioStream | None:
    stream = container.streams.best("audio") or next(iter(container.streams.audio), None)
    if not isinstance(stream, av.AudioStream):
        return None
    if stream.codec_context is None:
        raise RowError("there is no decoder for its sound; convert it, or set include_audio: false")
    return stream


def _decode(container: av.container.InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    for number, packet in enumerate(container.demux(stream)):
        try:
            yield from stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            if number >= PARTIAL_PACKETS or container.format.name not in ("mpegts", "mpeg"):
                raise RowError(f"its sound is damaged ({error.strerror})") from None


def _require_within_limit(seconds: float) -> None:
    if seconds > MAX_SOUND_HOURS * 3600:
        raise RowError(f"its sound is longer than the limit of {MAX_SOUND_HOURS} hours; set include_audio: false")
