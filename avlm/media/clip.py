"""A decoded clip, and the options that it is decoded with."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from avlm.media.frame_rule import FrameRule

Frames = npt.NDArray[np.uint8]  # (frames, height, width, RGB)
Sound = npt.NDArray[np.float32]  # mono, between -1 and 1

UNKNOWN_FPS = 30.0


@dataclass(frozen=True)
class MediaOptions:
    rule: FrameRule
    decoder: str = "pyav"
    jpeg_round_trip: bool = False
    square: bool = False
    sampling_rate: int | None = None  # None: no sound is wanted


@dataclass(frozen=True)
class Clip:
    frames: Frames
    frame_indices: list[int]  # in the source
    fps: float  # of the source
    sound: Sound | None = None
