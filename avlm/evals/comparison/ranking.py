"""The best run on an eval set, and the others' paired differences from it.

The best of many is partly lucky. So the intervals are widened until those of all pairs hold together, and then it
doesn't matter that the pairs were chosen after the scores were seen.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from avlm.evals.comparison.measures import JUDGE, MEASURES, Figure, Measure
from avlm.evals.comparison.runs import Run
from avlm.evals.comparison.sets import EvalSet, Rows
from avlm.evals.intervals import estimate_mean, tail_among
from avlm.evals.paired import finding

BEST = "best"
NOT_RANKED = "not ranked"
_NO_RIVAL = "no rival"
_LEAST_JUDGED = 0.9  # of the rows of the run with most; a judge fails on a few rows of most runs


class Place(NamedTuple):
    """A run's line in a ranking."""

    run: Run
    figure: Figure  # on the rows that all ranked runs have a score for, if it is one of them
    standing: str  # BEST, NOT_RANKED, or what its difference shows
    difference: Figure | None = None  # this run minus the best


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
    def ranked(self) -> list[Place]:
        return [place for place in self.places if place.standing != NOT_RANKED]

    @property
    def rows(self) -> int:
        return max(place.figure.rows for place in self.ranked or self.places)

    @property
    def title(self) -> str:
        return f"{self.eval_set.name}: {self.measure.name}"

    @property
    def lead(self) -> str:
        """What to say of the best run if none is within noise of it."""
        is_clear = all(place.standing in (BEST, "worse") for place in self.ranked)
        return "every other ranked run is worse" if is_clear else "too few clips tell whether its lead is noise"

    def labels(self, places: list[Place]) -> list[str]:
        return [self.eval_set.label(place.run) for place in places]

    def standing_at(self, standing: str) -> list[Place]:
        return [place for place in self.places if place.standing == standing]

    def caveats(self) -> Iterator[str]:
        if any(place.run.figures[self.measure].rows > self.rows for place in self.ranked):
            yield f"{self.title} is ranked on the {self.rows:,} rows that have a score in every ranked run"


def rank(eval_set: EvalSet, rows: Rows) -> Iterator[Ranking]:
    """One for accuracy, and one for each judge."""
    for measure in MEASURES:
        by_judge: dict[str | None, list[Run]] = {}
        for run in eval_set.runs:
            if measure in run.figures:
                by_judge.setdefault(run.judge if measure == JUDGE else None, []).append(run)
        for judge, runs in by_judge.items():
            yield Ranking(eval_set, measure, judge, _places(runs, measure, rows))


def differences_from_best(earned: np.ndarray, clips: Sequence[Hashable], widest: int) -> list[Figure | None]:
    """`earned` is by run and row. The best run, which is the first of any that tie, gets None."""
    best, tail = earned.sum(axis=1).argmax(), tail_among(len(earned))

    def difference(own: np.ndarray) -> Figure:
        gains = own - earned[best]
        return Figure(float(gains.mean()), estimate_mean(gains, clips, (-widest, widest), tail=tail).interval, len(own))

    return [None if number == best else difference(own) for number, own in enumerate(earned)]


def _places(runs: Sequence[Run], measure: Measure, rows: Rows) -> list[Place]:
    places = {run: Place(run, run.figures[measure], NOT_RANKED) for run in runs}
    rivals = _rivals(runs, measure)
    earned = np.full((len(rivals), len(rows.questions)), np.nan)
    for own, run in zip(earned, rivals, strict=True):
        own[rows.of[run]] = np.array(run.values(measure), float)
    # A run must not win by lacking the scores of hard rows.
    shared = np.flatnonzero(~np.isnan(earned).any(axis=0))
    if len(rivals) == 1:
        places[rivals[0]] = places[rivals[0]]._replace(standing=_NO_RIVAL)
    elif rivals and len(shared):
        clips = [rows.questions[number].footage for number in shared]
        gaps = differences_from_best(earned[:, shared], clips, measure.widest)
        for run, own, gap in zip(rivals, earned[:, shared], gaps, strict=True):
            if (figure := run.figures[measure]).rows > len(shared):
                interval = estimate_mean(own, clips, measure.limits).interval
                figure = figure._replace(value=float(own.mean()), interval=interval, rows=len(shared))
            places[run] = Place(run, figure, finding(gap.interval) if gap else BEST, gap)
    return list(places.values())


def _rivals(runs: Sequence[Run], measure: Measure) -> list[Run]:
    """Not those that stopped early or were judged in part: the others would be ranked on just their rows."""
    whole = [run for run in runs if not run.is_partial]
    most = max((run.figures[measure].rows for run in whole), default=0)
    return [run for run in whole if measure != JUDGE or run.figures[JUDGE].rows >= _LEAST_JUDGED * most]
