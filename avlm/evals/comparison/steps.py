"""Series: the runs of a ranking that differ only in the step of one training run."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from avlm.checkpoints.steps import step_folder, step_of
from avlm.evals.choices.grading import Standing
from avlm.evals.comparison.answers import UNGRADED
from avlm.evals.comparison.members import short_names
from avlm.evals.comparison.ranking import Place, Ranking
from avlm.evals.comparison.runs import Run
from avlm.evals.comparison.sets import Rows
from avlm.evals.comparison.settings import answer_settings

_CHECKPOINT_KEYS = ("adapter_path", "model_path")


class Change(NamedTuple):
    """The rows that became right since an earlier run, and those that ceased to be."""

    since: Run
    mended: int
    broken: int


class Point(NamedTuple):
    """One step of a series."""

    step: int
    place: Place
    change: Change | None  # since the step before, or the base model


@dataclass
class Series:
    """The steps of one training run, under the same other settings."""

    name: str
    points: list[Point]
    base: Place | None


def find_series(ranking: Ranking, rows: Rows) -> list[Series]:
    """Partial runs are left out, as their scores are on other rows."""
    values = {place.run: _values(place.run) for place in ranking.ranked}
    # If both carry steps, the curve follows the one that has more.
    key = max(_CHECKPOINT_KEYS, key=lambda key: len({step_of(own.get(key, "")) for own in values.values()}))
    others = [
        other
        for other in dict.fromkeys(other for own in values.values() for other in own)
        if other not in (key, "data_path") and len({own[other] for own in values.values() if other in own}) > 1
    ]
    steps: dict[tuple[Path, tuple[str, ...], int], dict[int, Place]] = {}
    bases: dict[tuple[str, ...], Place] = {}
    repeats = Counter[Hashable]()
    for place in ranking.ranked:
        path, rest = values[place.run].get(key, ""), tuple(_spell(place.run, other) for other in others)
        if (step := step_of(path)) is not None:
            training = step_folder(path).parent
            repeats[training, rest, step] += 1  # as with step_99 beside step_99_ema
            steps.setdefault((training, rest, repeats[training, rest, step]), {})[step] = place
        elif path == "none" or (key == "model_path" and path and not _lies_among_steps(path, key, values)):
            bases.setdefault(rest, place)

    trainings = list(dict.fromkeys(training for training, _, _ in steps))
    names = dict(zip(trainings, short_names(trainings), strict=True))
    series = []
    for (training, rest, repeat), by_step in steps.items():
        words = [names[training]] if len(trainings) > 1 or not rest else []
        name = ", ".join([*words, *rest]) + (f" ({repeat})" if repeat > 1 else "")
        # A base model outside the sweep, or among loose runs, may differ in what training recorded.
        base = bases.get(rest) or next((place for place in bases.values() if not place.run.cell), None)
        series.append(Series(name, _points(by_step, base, ranking.measure.kind, rows), base))
    return series


def checkpoint_step(run_values: dict[str, str]) -> int | None:
    steps = (step_of(run_values.get(key, "")) for key in _CHECKPOINT_KEYS)
    return next((step for step in steps if step is not None), None)


def _values(run: Run) -> dict[str, str]:
    """A loose run's video_root only follows its eval file."""
    return run.cell.values if run.cell else {k: value for k, value in answer_settings(run).items() if k != "video_root"}


def _spell(run: Run, key: str) -> str:
    label = run.cell.labels.get(key) if run.cell else None
    return f"{key}={label or _values(run).get(key) or answer_settings(run).get(key, 'not recorded')}"


def _lies_among_steps(path: str, key: str, values: dict[Run, dict[str, str]]) -> bool:
    """Then it is that training's `final` or `best`, and no base model."""
    steps = (own[key] for own in values.values() if step_of(own.get(key, "")) is not None)
    return step_folder(path).parent in {step_folder(step).parent for step in steps}


def _points(by_step: dict[int, Place], base: Place | None, kind: str, rows: Rows) -> list[Point]:
    points, before = [], base
    for step, place in sorted(by_step.items()):
        points.append(Point(step, place, _change(place.run, before.run, kind, rows) if before else None))
        before = place
    return points


def _change(run: Run, since: Run, kind: str, rows: Rows) -> Change:
    mended = broken = 0
    for here, there in rows.shared(run, since):
        now, before = run.answers[here].outcome, since.answers[there].outcome
        if now != before and run.questions[here].kind == kind and UNGRADED not in (now, before):
            mended += now == Standing.RIGHT
            broken += before == Standing.RIGHT
    return Change(since, mended, broken)
