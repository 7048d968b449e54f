"""A stretch of a medium: which of its frames or samples lie within, and whether the medium has it."""

import math
from typing import NamedTuple, Self

from avlm.errors import RowError
from avlm.media.paths import MediaRef

MAX_OVERSHOOT_SECONDS = 2  # an annotation that runs to the end of a clip is often rounded up past it
_ROUNDING_SECONDS = 1e-6  # a frame at a third of a second is at 0.333333 as well as at 0.333334


class Stretch(NamedTuple):
    """Seconds from the medium's beginning. It includes its start, and not its end."""

    start: float
    end: float  # may be infinite

    @classmethod
    def of(cls, medium: MediaRef) -> Self:
        stretch = cls(medium.start or 0, math.inf if medium.end is None else medium.end)
        if not 0 <= stretch.start < stretch.end:
            raise RowError(f"{stretch} must start at 0 or later, and end after it starts")
        return stretch

    def __str__(self) -> str:
        return f"the stretch from {_told(self.start)} to {'the end' if self.end == math.inf else _told(self.end)}"

    @property
    def bounds(self) -> tuple[float, float]:
        """To compare times with."""
        return self.start - _ROUNDING_SECONDS, self.end - _ROUNDING_SECONDS

    @property
    def must_pass(self) -> float:
        """A medium that ends by this time doesn't have the stretch."""
        latest_end = 0 if self.end == math.inf else self.end - MAX_OVERSHOOT_SECONDS - _ROUNDING_SECONDS
        return max(self.start + _ROUNDING_SECONDS, latest_end)

    def among(self, count: int, rate: float, first_time: float = 0) -> slice:
        """Those within, of so many frames or samples at a steady rate."""
        return slice(*(math.ceil(min(max((bound - first_time) * rate, 0), count)) for bound in self.bounds))

    def outside(self, track: str, length: float) -> RowError:
        return RowError(f"{self} is outside the file, whose {track} ends at {_told(length)}")

    def empty(self) -> RowError:
        return RowError(f"no frame begins in {self}; make it longer")


def _told(seconds: float) -> str:
    return f"{round(seconds, 3):.10g} s"
