"""The charts' data: a line for each category, and on it a mark for each run."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple, Self

from avlm.evals.comparison.measures import ACCURACY, Figure
from avlm.evals.comparison.ranking import Ranking
from avlm.evals.comparison.runs import Run
from avlm.evals.figures import in_order
from avlm.evals.record import COLUMN_GROUPINGS, GROUPINGS, NO_GROUP

MAX_LINES = 60
Line = tuple[str, dict[Run, Figure]]


class Axis(NamedTuple):
    """A scale, and how its values are spelt."""

    low: float
    high: float
    ticks: Sequence[float]
    spell: Callable[[float], str]

    @classmethod
    def around(cls, values: Sequence[float], least_step: float, spell: Callable[[float], str]) -> Self:
        """With at most five ticks, at round numbers."""
        low, high = min(values), max(*values, min(values) + least_step)
        steps = (least_step * factor * 10**power for power in count() for factor in (1, 2, 5))
        numbered = ((step, range(math.ceil(low / step), math.floor(high / step) + 1)) for step in steps)
        step, numbers = next((step, numbers) for step, numbers in numbered if len(numbers) <= 5)
        return cls(low, high, [number * step for number in numbers], spell)

    def share(self, value: float) -> float:
        return min(max((value - self.low) / (self.high - self.low), 0), 1)

    def place(self, value: float, downwards: bool = False) -> str:
        return f"{100 * abs(downwards - self.share(value)):.2f}%"

    def tick(self, value: float) -> str:
        number, unit = self.spell(value).removesuffix("%"), "%" if self.spell(value).endswith("%") else ""
        return f"{number.rstrip('0').rstrip('.') if '.' in number else number}{unit}" if value else "0"


class Chart(NamedTuple):
    """Named lines on one axis, each with a figure for some of the runs."""

    title: str
    names: dict[Run, str]
    lines: list[Line]
    left_out: int  # lines, beyond MAX_LINES
    axis: Axis
    best: Run | None = None
    is_difference: bool = False
    class_filter: dict[str, str] | None = None  # if the lines are classes, the rest of a filter for their rows


def ends(figures: Iterable[Figure]) -> list[float]:
    return [end for figure in figures for end in figure.interval or [figure.value]]


def difference_axis(differences: Iterable[Figure], spell: Callable[[float], str]) -> Axis:
    return Axis.around([0, *ends(differences)], 0.01, spell)


def split_charts(ranking: Ranking, fields: Sequence[str], names_the_set: bool) -> list[Chart]:
    """By each of the user's `fields`, and then by the groupings that the rows have."""
    measure, eval_set = ranking.measure, ranking.eval_set
    names = {place.run: eval_set.label(place.run) for place in ranking.places}
    axis = Axis(*measure.limits, (0, 0.5, 1) if measure == ACCURACY else (1, 4, 7, 10), measure.spell)
    best, charts = ranking.best and ranking.best.run, []
    groupings = (*GROUPINGS, *COLUMN_GROUPINGS) if measure == ACCURACY else GROUPINGS[:1]
    for field in dict.fromkeys([*fields, *groupings]):
        lines, left_out = largest_lines({run: run.splits[measure, field] for run in names})
        if [name for name, _ in lines] != [NO_GROUP]:
            subject = ranking.title if names_the_set else measure.name.capitalize()
            title = f"{subject} by {field.replace('_', ' ') if field in groupings else field}"
            rows = {"set": eval_set.name, "kind": measure.kind} if field == "class" else None
            charts.append(Chart(title, names, lines, left_out, axis, best, class_filter=rows))
    return charts


def largest_lines(tables: Mapping[Run, Mapping[str, Figure]]) -> tuple[list[Line], int]:
    """Also gives the number of those that are left out."""
    sizes = Counter[str]()
    for table in tables.values():
        sizes.update({name: figure.rows for name, figure in table.items()})
    names = in_order(name for name, _ in sizes.most_common(MAX_LINES))
    lines = [(name, {run: table[name] for run, table in tables.items() if name in table}) for name in names]
    return lines, len(sizes) - len(lines)
