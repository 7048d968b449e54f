"""How far two engines' logits lie apart, and whether rounding explains it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from avlm.engine.jobs import Tokens

# The median distance that always passes. Stock bf16 lies 0.011 from float32 at the real width.
LEAST_LIMIT = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
NOISE_FACTOR = 3
# One flipped expert moves a step far, so a row, or a clip with fewer steps than this, is allowed that factor more.
ENOUGH_STEPS, FEW_STEPS_FACTOR = 4, 10
USELESS_LIMIT = 0.3  # a wrong engine might pass it


class Trace(NamedTuple):
    prompt: Tokens
    tokens: Sequence[int]
    text: str
    logits: list[torch.Tensor]


class RowComparison(NamedTuple):
    line: int
    distances: list[float]  # at each step for which both engines had the same tokens before them
    fast_text: str
    reference_text: str
    same_tokens: bool

    @property
    def median(self) -> float:
        return statistics.median(self.distances)


@dataclass(frozen=True)
class Agreement:
    clips: list[list[RowComparison]]
    clips_with_sound: int
    dtype: torch.dtype
    noise: float | None  # how far rounding alone moves the reference's logits

    @property
    def rows(self) -> list[RowComparison]:
        return [row for rows in self.clips for row in rows]

    @property
    def worst_median(self) -> float:
        """Over all rows, and over each clip's. Rows count alike, because a wrong one parts early and has few steps."""
        judged = [rows for rows in self.clips if sum(len(row.distances) for row in rows) >= ENOUGH_STEPS]
        return max(statistics.median(row.median for row in rows) for rows in (self.rows, *judged))

    @property
    def worst_row(self) -> float:
        return max(row.median for row in self.rows)

    @property
    def limit(self) -> float:
        return max(LEAST_LIMIT[self.dtype], NOISE_FACTOR * (self.noise or 0))

    @property
    def row_limit(self) -> float:
        return FEW_STEPS_FACTOR * self.limit

    @property
    def is_conclusive(self) -> bool:
        return self.limit < USELESS_LIMIT

    @property
    def is_within_limits(self) -> bool:
        return self.worst_median <= self.limit and self.worst_row <= self.row_limit


def logit_distances(actual: Trace, expected: Trace) -> list[float]:
    """Relative, and after removing each side's mean, which changes no choice."""
    distances = []
    for step, (token, wanted) in enumerate(zip(actual.tokens, expected.tokens, strict=False)):
        ours, theirs = (trace.logits[step] - trace.logits[step].mean() for trace in (actual, expected))
        distances.append(float(((ours - theirs).norm() / theirs.norm()).nan_to_num(torch.inf)))
        if token != wanted:
            break
    return distances
