"""When a video's frames are shown, and so which are picked and what times the model is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from avlm.media.frame_rule import FrameRule

Seconds = npt.NDArray[np.float64]

BROADCAST_JUMP_SECONDS = 10  # a longer gap in MPEG-TS is a new clock and not a pause, as FFmpeg has it too
RATE_TOLERANCE = 0.05
TIME_TOLERANCE_SECONDS = 0.25  # a cut without re-encoding leaves gaps of a few frames at its end


class Choice(NamedTuple):
    """The frames picked from a video, with the rate and any ticks that tell the model their times."""

    indices: list[int]
    fps: float
    ticks: list[int] | None


@dataclass(frozen=True)
class Timeline:
    """The times at which a video's frames are shown."""

    frames: int
    stated_fps: float
    seconds: Seconds | None  # each frame's, from the first, if the file tells them
    form: str  # FFmpeg's name for the container
    tolerance: float = TIME_TOLERANCE_SECONDS  # up to this error, the model is told the times that training told it

    @classmethod
    def of(cls, frames: int, stated_fps: float, seconds: Seconds | None, form: str) -> Self:
        if seconds is None or not (steps := np.diff(seconds)).any() or not (steps >= 0).all():
            return cls(frames, stated_fps, None, form)
        if form == "mpegts":
            steps[steps > BROADCAST_JUMP_SECONDS] = np.median(steps)
        return cls(frames, stated_fps, np.concatenate([[0], steps.cumsum()]), form)

    def as_decoded(self, seconds: Sequence[float | None]) -> Self:
        """Frames come in order of display, though the times that FFmpeg guesses for them may not."""
        times = None if self.seconds is None else np.sort(np.array(seconds, dtype=float))
        return self.of(len(seconds), self.mean_fps, times, self.form)

    @property
    def mean_fps(self) -> float:
        """Outside mp4 and mov, the header's rate is only nominal, and a variable-rate clip may be far from it."""
        if self.seconds is None or not self.seconds[-1] or self.form.startswith("mov"):
            return self.stated_fps
        steps, length = self.frames - 1, float(self.seconds[-1])
        is_far = abs(length * self.stated_fps - steps) > max(self._slack(self.stated_fps), RATE_TOLERANCE * steps)
        return steps / length if is_far else self.stated_fps

    def choose(self, rule: FrameRule) -> Choice:
        fps = self.mean_fps if rule.uses_true_times else self.stated_fps
        indices = rule.indices(self.frames, fps)
        return Choice(indices, fps, self.ticks(indices, fps) if rule.uses_true_times else None)

    def ticks(self, indices: list[int], fps: float) -> list[int] | None:
        """None if the indices tell the time well enough: those are what training gave the model."""
        if self.seconds is None:
            return None
        ticks = self.seconds[indices] * fps
        return ticks.round().astype(int).tolist() if np.abs(ticks - indices).max() > self._slack(fps) else None

    def _slack(self, fps: float) -> float:
        """The tolerance in frames. Times are told in whole frames, so it is never less than one."""
        return max(1, self.tolerance * fps)
