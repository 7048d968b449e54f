"""The two things that runs are compared on, and a run's figures for each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from avlm.evals import figures
from avlm.evals.intervals import estimate_mean
from avlm.evals.judge.verdict import HIGHEST, LOWEST
from avlm.evals.record import Prediction
from avlm.runs.records import MCQ, OPEN_ENDED


class Measure(NamedTuple):
    """A mean over the rows of one evaluation_type, and how it is spelt."""

    name: str
    kind: str
    limits: tuple[int, int]
    spell: Callable[[float], str]
    spell_difference: Callable[[float], str]

    @property
    def widest(self) -> int:
        """The most by which two runs can differ on a row."""
        return self.limits[1] - self.limits[0]


ACCURACY = Measure("accuracy", MCQ, (0, 1), figures.percent, figures.points)
JUDGE = Measure("judge's score", OPEN_ENDED, (LOWEST, HIGHEST), figures.score, "{:+z.2f}".format)
MEASURES = (ACCURACY, JUDGE)


class Figure(NamedTuple):
    """A mean over some rows, with its interval."""

    value: float
    interval: Sequence[float] | None
    rows: int
    chance: float | None = None


class Earned(NamedTuple):
    """What a row earned, and how many options it had."""

    row: Prediction
    value: int
    options: int


def figure_of(earned: Sequence[Earned], measure: Measure) -> Figure:
    clips = [item.row.footage for item in earned]
    mean, interval = estimate_mean([item.value for item in earned], clips, measure.limits)
    assert mean is not None
    chances = [1 / item.options for item in earned if item.options]
    return Figure(mean, interval, len(earned), fmean(chances) if chances else None)


def figures_by(field: str, earned: Iterable[Earned], measure: Measure) -> dict[str, Figure]:
    parts = defaultdict(list)
    for item in earned:
        parts[item.row.group(field)].append(item)
    return {name: figure_of(part, measure) for name, part in parts.items()}
