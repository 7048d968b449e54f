"""What the page shows of runs' confidence: accuracy against the share of rows answered, and the confidently wrong."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from avlm.evals.choices.confidence import Belief
from avlm.evals.comparison.extras import extras_table
from avlm.evals.comparison.gather import Comparison
from avlm.evals.comparison.runs import Run
from avlm.evals.comparison.sets import EvalSet, Rows
from avlm.evals.figures import percent
from avlm.evals.record import Question
from avlm.evals.report.charts import Axis
from avlm.evals.report.panels import COLOURS
from avlm.runs.records import MCQ

_POINTS = 100
_LISTED = 10
_NO_BELIEF = -1.0


class Point(NamedTuple):
    """The accuracy if only a share of the rows is answered, the most confident first."""

    share: float
    accuracy: float
    least: float | None  # the probability of the last of them, if it has one


class Mistake(NamedTuple):
    """A row whose likeliest letter is confident and wrong."""

    number: int  # among the page's rows
    row: Question
    belief: Belief
    true_letter: str


class Line(NamedTuple):
    """A run's curve, and the worst of its confident mistakes."""

    run: Run
    points: list[Point]
    worst: list[Mistake]
    mistakes: int


class Section(NamedTuple):
    """An eval set's table of further scores, and its plots, each with as many lines as colours can tell apart."""

    eval_set: EvalSet
    headings: list[str]
    cells: dict[Run, list[str]]
    plots: list[list[Line]]
    axis: Axis


def make_sections(comparison: Comparison) -> Iterator[Section]:
    for eval_set in comparison.sets:
        headings, cells = extras_table(eval_set.runs)
        lines = [_line(run, comparison.rows) for run in eval_set.runs if "confidence" in run.extras]
        axis = Axis.around([1, 0.9, *(point.accuracy for line in lines for point in line.points)], 0.01, percent)
        plots = [lines[first : first + COLOURS] for first in range(0, len(lines), COLOURS)]
        if headings:
            yield Section(eval_set, headings, cells, plots, axis)


def accuracy_by_share(probabilities: Sequence[float], are_right: Sequence[bool]) -> list[Point]:
    """Rows of equal probability have no order, so each counts as their mean: what a random order gives on average."""
    levels, level_of, sizes = np.unique(np.negative(probabilities), return_inverse=True, return_counts=True)
    rows, right = sizes.cumsum(), np.bincount(level_of, np.array(are_right, float)).cumsum()
    answered = np.unique(np.ceil(np.arange(1, _POINTS + 1) * rows[-1] / _POINTS))
    accuracies = np.interp(answered, [0, *rows], [0, *right]) / answered
    lowest = -levels[np.searchsorted(rows, answered)]
    return [
        Point(share, accuracy, None if least == _NO_BELIEF else least)
        for share, accuracy, least in np.column_stack([answered / rows[-1], accuracies, lowest]).tolist()
    ]


def _line(run: Run, rows: Rows) -> Line:
    numbered = list(zip(rows.of[run].tolist(), run.questions, run.answers, strict=True))
    scored = [answer for _, row, answer in numbered if row.kind == MCQ and answer.value is not None]
    points = accuracy_by_share(
        [answer.belief.probability if answer.belief else _NO_BELIEF for answer in scored],
        [answer.belief is not None and answer.belief.likeliest == answer.true_letter for answer in scored],
    )
    mistakes = [
        Mistake(number, row, answer.belief, answer.true_letter)
        for number, row, answer in numbered
        if answer.belief and answer.is_confidently_wrong
    ]
    mistakes.sort(key=lambda mistake: -mistake.belief.probability)
    return Line(run, points, mistakes[:_LISTED], len(mistakes))
