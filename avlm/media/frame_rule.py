"""Which frames of a clip the model sees."""

import math
from dataclasses import dataclass

import numpy as np

LEGACY_FRAMES_AT_ZERO_FPS = 8


@dataclass(frozen=True)
class FrameRule:
    fps: float
    max_frames: int  # 0 or less: no cap
    legacy: bool = False

    def indices(self, frame_count: int, source_fps: float) -> list[int]:
        """Evenly spaced over the whole clip. The order of the arithmetic is training's, down to its rounding."""
        rate = int(self.fps) if self.legacy else self.fps
        if rate > 0:
            count = max(1, math.floor(min(frame_count / source_fps * rate, frame_count)))
        else:
            count = LEGACY_FRAMES_AT_ZERO_FPS if self.legacy else frame_count
        if self.max_frames > 0:
            count = min(count, self.max_frames)
        if count >= frame_count:
            return list(range(frame_count))
        return np.unique(np.linspace(0, frame_count - 1, count).round().astype(int)).tolist()
