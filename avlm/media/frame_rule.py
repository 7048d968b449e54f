"""Which frames of a clip the model sees."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:  # decode workers start sooner without pydantic
    from avlm.config.parts import View


@dataclass(frozen=True)
class FrameRule:
    """A rate and a cap, which give the indices of a clip's frames."""

    fps: float  # 0: every frame
    max_frames: int  # 0 or less: no cap
    uses_true_times: bool = True

    @classmethod
    def of(cls, view: "View") -> Self:
        preset = view.preset
        fps = int(view.video_fps) if preset.whole_frame_rate else view.video_fps
        caps = [view.max_video_frames] if fps else [view.max_video_frames, preset.frames_at_zero_fps]
        return cls(fps, min((cap for cap in caps if cap > 0), default=0), preset.uses_true_times)

    def indices(self, frame_count: int, source_fps: float) -> list[int]:
        """Evenly spaced over the whole clip. The order of the arithmetic is training's, down to its rounding."""
        count = frame_count
        if self.fps > 0:
            count = max(1, math.floor(min(frame_count / source_fps * self.fps, frame_count)))
        if self.max_frames > 0:
            count = min(count, self.max_frames)
        if count >= frame_count:
            return list(range(frame_count))
        return np.unique(np.linspace(0, frame_count - 1, count).round().astype(int)).tolist()
