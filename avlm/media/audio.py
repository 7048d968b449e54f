"""A clip's whole sound track as training read it: downmixed and resampled by FFmpeg to 16-bit mono."""

from itertools import chain, groupby

import av
import numpy as np

from avlm.media.clip import Sound
from avlm.media.containers import open_container

MIN_SECONDS = 0.05  # features are normalised over time, which takes a few of them


def read_sound(path: str, sampling_rate: int) -> Sound | None:
    """None if the clip has no track, or one too short to hear."""
    with open_container(path) as container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream):
            return None
        pieces: list[av.AudioFrame] = []
        # A broadcast may switch between stereo and 5.1 midway, and a resampler takes one format.
        for _, frames in groupby(container.decode(stream), lambda f: (f.format.name, f.layout.name, f.rate)):
            resampler = av.AudioResampler("s16", "mono", sampling_rate)
            for frame in chain(frames, [None]):
                pieces += resampler.resample(frame)
    if sum(piece.samples for piece in pieces) < MIN_SECONDS * sampling_rate:
        return None
    return (np.concatenate([piece.to_ndarray()[0] for piece in pieces]) / 32768).astype(np.float32)
