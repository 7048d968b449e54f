"""The best run on an eval set, and the others' paired differences from it.

The best of many is partly lucky. So the intervals are widened until those of all pairs hold together, and then it
doesn't matter that the pairs were chosen after the scores were seen.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from avlm.evals.comparison.measures import JUDGE, MEASURES, Figure, Measure
from avlm.evals.comparison.runs import Run
from avlm.evals.comparison.sets import EvalSet, Rows
from avlm.evals.intervals import estimate_mean, tail_among
from avlm.evals.paired import finding

BEST = "best"
_NOT_RANKED = "not ranked"
_LEAST_JUDGED = 0.9  # of the rows of the run with most; a judge fails on a few rows of most runs


class Place(NamedTuple):
    """A run's line in a ranking."""

    run: Run
    figure: Figure
    standing: str  # BEST, what its difference shows, or why it isn't ranked
    difference: Figure | None = None  # this run minus the best

    @property
    def is_ranked(self) -> bool:
        return not self.standing.endswith(_NOT_RANKED)


class Ranking(NamedTuple):
    """The runs of an eval set that have one measure, in their given order."""

    eval_set: EvalSet
    measure: Measure
    judge: str | None
    places: list[Place]

    @property
    def best(self) -> Place | None:
        """None unless at least two runs could be ranked."""
        return next(iter(self.standing_at(BEST)), None)

    @property
    def title(self) -> str:
        return f"{self.eval_set.name}: {self.measure.name}"

    @property
    def lead(self) -> str:
        """What to say of the best run if none is within noise of it."""
        is_clear = all(place.standing in (BEST, "worse") for place in self.places if place.is_ranked)
        return "every other ranked run is worse" if is_clear else "too few clips tell whether its lead is noise"

    def labels(self, places: list[Place]) -> list[str]:
        return [self.eval_set.label(place.run) for place in places]

    def standing_at(self, standing: str) -> list[Place]:
        return [place for place in self.places if place.standing == standing]


def rank(eval_set: EvalSet, rows: Rows) -> Iterator[Ranking]:
    """One for accuracy, and one for each judge."""
    for measure in MEASURES:
        by_judge: dict[str | None, list[Run]] = {}
        for run in eval_set.runs:
            if measure in run.figures:
                by_judge.setdefault(run.judge if measure == JUDGE else None, []).append(run)
        for judge, runs in by_judge.items():
            yield Ranking(eval_set, measure, judge, list(_places(runs, measure, rows)))


def _places(runs: Sequence[Run], measure: Measure, rows: Rows) -> Iterator[Place]:
    most = max(run.figures[measure].rows for run in runs)
    unranked = {run: "partial" for run in runs if run.is_partial}
    if measure == JUDGE:
        unranked = {run: "judged in part" for run in runs if run.figures[JUDGE].rows < _LEAST_JUDGED * most} | unranked
    ranked = [run for run in runs if run not in unranked]
    best = max(ranked, key=lambda run: run.figures[measure].value, default=runs[0])
    for run in runs:
        figure = run.figures[measure]
        if run in unranked:
            yield Place(run, figure, f"{unranked[run]}, {_NOT_RANKED}")
        elif run is best:
            yield Place(run, figure, BEST if len(ranked) > 1 else "no rival")
        else:
            difference = _difference(run, best, measure, rows, tail_among(len(ranked)))
            yield Place(run, figure, finding(difference and difference.interval), difference)


def _difference(run: Run, best: Run, measure: Measure, rows: Rows, tail: float) -> Figure | None:
    ours, theirs = run.values(measure), best.values(measure)
    gains, clips = [], []
    for here, there in rows.shared(run, best):
        if (own := ours[here]) is not None and (other := theirs[there]) is not None:
            gains.append(own - other)
            clips.append(run.questions[here].clip)
    mean, interval = estimate_mean(gains, clips, (-measure.widest, measure.widest), tail=tail)
    return None if mean is None else Figure(mean, interval, len(gains))
