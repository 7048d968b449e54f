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
ENOUGH_ROWS = 3  # rounding seldom moves this many rows far at the same step
USELESS_LIMIT = 0.3  # a wrong engine might pass it


class Trace(NamedTuple):
    """One engine's answer to one row, with the logits of every step."""

    prompt: Tokens
    tokens: Sequence[int]
    text: str
    logits: torch.Tensor  # (token, vocabulary)


class RowComparison(NamedTuple):
    """One row, as two engines answered it."""

    line: int
    distances: list[float]  # at each step of the reference's answer
    fast_text: str
    reference_text: str
    same_tokens: bool
    same_first_token: bool

    @property
    def first_steps(self) -> list[float]:
        """A fixed count of steps. Ending it where the texts part would pick the step that rounding moved furthest."""
        return self.distances[:ENOUGH_STEPS]

    @property
    def worst(self) -> float:
        first_step = 0 if self.same_first_token else self.distances[0]
        return max(statistics.median(self.distances), statistics.median(self.first_steps), first_step)


@dataclass(frozen=True)
class Agreement:
    """The comparison of two engines over a few clips, with its limits."""

    clips: list[list[RowComparison]]
    clips_with_sound: int
    dtype: torch.dtype
    noise: float | None  # how far rounding alone moves the reference's logits, if that was measured

    @property
    def rows(self) -> list[RowComparison]:
        return [row for rows in self.clips for row in rows]

    @property
    def worst_median(self) -> float:
        """A fault in the prefill, or in the state that it hands on, fades, so the earliest steps are judged apart."""
        whole = self._worst_median([[row.distances for row in rows] for rows in self.clips])
        early = self._worst_median([[row.first_steps for row in rows] for rows in self.clips])
        return max(whole, early, _worst_shared_step(self.rows))

    def _worst_median(self, clips: list[list[list[float]]]) -> float:
        """Over all rows, and over each clip's. Rows count alike, however long their answers are."""
        # In float32 a flipped expert makes one row stand out, and the limit for a row is tight enough to judge that.
        middle = statistics.median_low if self.dtype == torch.float32 else statistics.median
        of_clips = [middle(map(statistics.median, rows)) for rows in clips if sum(map(len, rows)) >= ENOUGH_STEPS]
        return max([statistics.median(statistics.median(row) for rows in clips for row in rows), *of_clips])

    @property
    def worst_row(self) -> float:
        return max(row.worst for row in self.rows)

    @property
    def limit(self) -> float:
        return max(LEAST_LIMIT[self.dtype], NOISE_FACTOR * (self.noise or 0))

    @property
    def row_limit(self) -> float:
        return min(FEW_STEPS_FACTOR * self.limit, 1)  # unrelated logits lie at about 1.4

    @property
    def is_conclusive(self) -> bool:
        if self.noise is None and self.dtype != torch.float32:  # a deep model's rounding passes the least limit
            return self.is_within_limits
        return self.limit < USELESS_LIMIT

    @property
    def is_within_limits(self) -> bool:
        return self.worst_median <= self.limit and self.worst_row <= self.row_limit


def _worst_shared_step(rows: list[RowComparison]) -> float:
    """The greatest distance that all rows reach at one of their first steps. A median over steps would hide it."""
    steps = ([row.first_steps[step] for row in rows if step < len(row.first_steps)] for step in range(ENOUGH_STEPS))
    return max((min(distances) for distances in steps if len(distances) >= ENOUGH_ROWS), default=0)


def rounding_step(dtype: torch.dtype, reference: str) -> float | None:
    """The relative change of the media whose effect stands for rounding. None where the least limit is enough."""
    if dtype != torch.float32:
        return torch.finfo(dtype).eps
    # Megatron's vision tower has the tanh form of GELU, which is off by up to 5e-4, as if rounded to float16.
    return torch.finfo(torch.float16).eps if reference == "megatron" else None


def logit_distances(actual: Trace, expected: Trace) -> list[float]:
    """Of two traces of the same tokens. Relative, and after removing each side's mean, which changes no choice."""
    ours, theirs = (logits - logits.mean(1, keepdim=True) for logits in (actual.logits, expected.logits))
    return ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).nan_to_num(torch.inf).tolist()
