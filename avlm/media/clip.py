"""A decoded clip, its outline, and the options that it is decoded with."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import numpy.typing as npt

from avlm.errors import RowError
from avlm.limits import MAX_FRAME_PIXELS, MAX_FRAMES_BYTES
from avlm.media.frame_rule import FrameRule
from avlm.media.paths import Kind, MediaRef

if TYPE_CHECKING:
    from avlm.config.parts import View

Frames = npt.NDArray[np.uint8]  # (frames, height, width, RGB)
Sound = npt.NDArray[np.float32]  # mono, between -1 and 1

UNKNOWN_FPS = 30.0
_WHOLE_VIDEO = MediaRef("")


@dataclass(frozen=True)
class MediaOptions:
    """All that decides what decoding a clip gives."""

    rule: FrameRule
    decoder: str = "pyav"
    jpeg_round_trip: bool = False
    square: bool = False
    sampling_rate: int | None = None  # None: no sound is wanted
    seconds_in_context: float | None = None  # of sound that would fill the model's context alone, if that is known
    has_pictures: bool = True
    medium: MediaRef = _WHOLE_VIDEO  # what a row says of the file

    @classmethod
    def of(cls, view: "View", sampling_rate: int | None, seconds_in_context: float | None = None) -> Self:
        rule, jpeg = FrameRule.of(view), view.preset.jpeg_round_trip
        return cls(rule, view.video_decoder, jpeg, view.resize, sampling_rate, seconds_in_context, view.include_video)

    def showing(self, medium: MediaRef) -> Self:
        return replace(self, medium=medium)

    @property
    def frame_rule(self) -> FrameRule:
        """The run's, but for what the row says itself."""
        rule, medium = self.rule, self.medium
        if medium.fps is not None:
            rule = replace(rule, fps=medium.fps)
        return rule if medium.max_frames is None else replace(rule, max_frames=medium.max_frames)


@dataclass(frozen=True)
class Clip:
    """The frames and sound that a model is shown. Sound alone has no frames, and a medium left out has neither."""

    frames: Frames
    frame_indices: list[int]  # in the source
    fps: float  # of the source
    sound: Sound | None = None
    ticks: list[int] | None = None  # if the rate varies: each frame's time, in steps of 1 / fps
    is_from_gpu: bool = False  # which changes nothing else
    kind: Kind = "video"

    @property
    def steady_indices(self) -> list[int]:
        """The frames' indices if the rate were steady. Processors take a frame's time to be index / fps."""
        return self.ticks or self.frame_indices

    def without_pictures(self) -> "Clip":
        """It gives the same prompts, and its frames take no memory."""
        return replace(self, frames=np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), self.frames.shape, (0,) * 4))


@dataclass(frozen=True)
class Outline:
    """What decides the length of a clip's prompts."""

    steady_indices: tuple[int, ...]
    fps: float
    size: tuple[int, int]  # height and width
    samples: int = 0  # of sound
    kind: Kind = "video"

    def blank_clip(self) -> Clip:
        shape = (len(self.steady_indices), *self.size, 3)
        frames = np.lib.stride_tricks.as_strided(np.zeros(shape[1:], np.uint8), shape, (0, shape[2] * 3, 3, 1))
        sound = np.zeros(self.samples, np.float32) if self.samples else None
        return Clip(frames, list(self.steady_indices), self.fps, sound, kind=self.kind)


def require_frames_fit(count: int, height: int, width: int) -> None:
    if height * width > MAX_FRAME_PIXELS:
        raise RowError(f"a frame of {width} x {height} has more than the limit of {MAX_FRAME_PIXELS:,} pixels")
    if count * height * width * 3 > MAX_FRAMES_BYTES:
        problem = f"{count:,} frames of {width} x {height} take more than the limit of {MAX_FRAMES_BYTES >> 30} GiB"
        raise RowError(f"{problem}; lower max_video_frames")
