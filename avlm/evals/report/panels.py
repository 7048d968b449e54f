"""What the page shows of a ranking: its curves against the training step, and each run's table of letters."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from avlm.evals.comparison.gather import Comparison
from avlm.evals.comparison.measures import ACCURACY
from avlm.evals.comparison.ranking import Place, Ranking
from avlm.evals.comparison.runs import Run
from avlm.evals.comparison.steps import Change, Series, find_series
from avlm.evals.report.charts import Axis, Chart, difference_axis, ends, split_charts

COLOURS = 6  # in page.css
NO_LETTER = "none"
_HABIT = 0.25  # by which a letter's share of the choices must exceed its share of the truths to be pointed out


class Curve(NamedTuple):
    """As many series as colours can tell apart."""

    series: list[Series]
    steps: Axis
    scores: Axis

    @property
    def bases(self) -> list[tuple[int, Place]]:
        """Each once, with the number of its first series."""
        numbered = [(number, series.base) for number, series in enumerate(self.series) if series.base]
        return list({base.run: (number, base) for number, base in reversed(numbered)}.values())[::-1]


class Letters(NamedTuple):
    """How often a run chose each letter when each was true."""

    run: Run
    counts: Counter[tuple[str, str]]
    true: Counter[str]
    chosen: Counter[str]

    @property
    def habit(self) -> str | None:
        """A letter that it chooses far more often than it is true."""
        excess = self.chosen - self.true
        return next(
            (key for key, n in excess.most_common() if key != NO_LETTER and n > _HABIT * self.true.total()), None
        )


class Panel(NamedTuple):
    """A ranking and its pictures."""

    ranking: Ranking
    gaps: Axis  # of the differences from the best
    curves: list[Curve]
    changes: dict[Run, Change]
    charts: list[Chart]
    letters: list[Letters]

    @property
    def choices(self) -> list[str]:
        return sorted({letter for table in self.letters for letter in (*table.true, *table.chosen)})

    @property
    def notable_letters(self) -> list[Letters]:
        """Of many runs, the page unfolds only the first, the best and those with a habit."""
        ends = (self.letters[0].run, self.ranking.best and self.ranking.best.run)
        return [table for table in self.letters if len(self.letters) <= COLOURS or table.habit or table.run in ends]


def make_panels(comparison: Comparison) -> Iterator[Panel]:
    for ranking in comparison.rankings:
        alike = (place for other in comparison.rankings if other.measure == ranking.measure for place in other.places)
        gaps = difference_axis(filter(None, (place.difference for place in alike)), ranking.measure.spell_difference)
        series = find_series(ranking, comparison.rows)
        changes = {point.place.run: point.change for line in series for point in line.points if point.change}
        charts = split_charts(ranking, comparison.fields, names_the_set=len(comparison.sets) > 1)
        letters = [_letters(place.run) for place in ranking.places] if ranking.measure == ACCURACY else []
        yield Panel(
            ranking, gaps, _curves(ranking, series), changes, charts, [table for table in letters if table.true]
        )


def _curves(ranking: Ranking, series: list[Series]) -> list[Curve]:
    steps = {point.step for line in series for point in line.points}
    if len(steps) < 2:
        return []
    places = [place for line in series for place in (line.base, *(point.place for point in line.points)) if place]
    across = Axis.around(list(steps), 1, "{:,.0f}".format)
    up = Axis.around(ends(place.figure for place in places), 0.01, ranking.measure.spell)
    return [Curve(series[first : first + COLOURS], across, up) for first in range(0, len(series), COLOURS)]


def _letters(run: Run) -> Letters:
    pairs = [(answer.true_letter, answer.reading or NO_LETTER) for answer in run.answers if answer.true_letter]
    return Letters(run, Counter(pairs), Counter(true for true, _ in pairs), Counter(chosen for _, chosen in pairs))
