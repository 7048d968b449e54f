"""The frames of a clip that a run saw, and those of them that the page shows. Decode workers import this."""

from dataclasses import dataclass
from typing import NamedTuple

from avlm.errors import RowError
from avlm.media.frame_rule import FrameRule
from avlm.media.paths import MediaRef

FRAMES_A_STRIP = 12


class FrameSet(NamedTuple):
    """The frames of one clip, stretch or image that a run saw."""

    medium: MediaRef
    indices: tuple[int, ...] | None  # from the stretch's start; None if the run didn't record them
    decoder: str = "pyav"
    square: bool = False


@dataclass(frozen=True)
class FramesToShow(FrameRule):
    """A strip's frames: evenly spaced among those seen or, if they aren't known, over the whole clip."""

    fps: float = 0
    max_frames: int = FRAMES_A_STRIP
    seen: tuple[int, ...] | None = None

    def indices(self, frame_count: int, source_fps: float) -> list[int]:
        seen = sorted(set(self.seen)) if self.seen else range(frame_count)
        if seen[-1] >= frame_count:
            raise RowError(f"the model saw frame {seen[-1]}, but the clip now has only {frame_count}")
        return [seen[place] for place in super().indices(len(seen), source_fps)]
