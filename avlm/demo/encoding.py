"""Writes frames and sound as a video file."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from avlm.media.clip import Frames, Sound

SAMPLING_RATE = 48000


def write_video(
    path: Path,
    frames: Iterable[Frames],
    fps: int | Fraction,
    sound: Sound | None = None,
    codec: str = "libx264",
    options: dict[str, str] | None = None,
) -> Path:
    """`frames` are RGB pictures, and `sound` is mono at SAMPLING_RATE."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as container:
        video = container.add_stream(codec, rate=fps, options=options)
        assert isinstance(video, av.VideoStream)
        audio = None if sound is None else container.add_stream("aac", rate=SAMPLING_RATE, layout="mono")
        for number, picture in enumerate(frames):
            if number == 0:
                video.codec_context.height, video.codec_context.width = picture.shape[:2]
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(video.encode(None))
        if audio is not None:
            samples = av.AudioFrame.from_ndarray(np.asarray(sound, np.float32)[None], format="fltp", layout="mono")
            samples.sample_rate, samples.pts = SAMPLING_RATE, 0
            container.mux(audio.encode(samples) + audio.encode(None))
    return path
