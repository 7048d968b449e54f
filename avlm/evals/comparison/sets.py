"""Eval sets, which are told by their rows: a file may be moved, copied or edited between runs."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import combinations
from pathlib import Path

import numpy as np

from avlm.evals.comparison.runs import Run
from avlm.evals.paired import finer, row_keys
from avlm.evals.record import Question


class Rows:
    """Every row of some runs, each once and with a number.

    A sweep's eval files never share one. Their rows may look alike, and yet be about other footage.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.questions: list[Question] = []
        self._numbers: dict[Hashable, int] = {}
        lists = list(dict.fromkeys(run.questions for run in runs))
        keys = dict(zip(lists, row_keys(lists), strict=True))
        copies = _copies_in_sweeps(runs, keys)

        @cache
        def numbers(questions: tuple[Question, ...], file: str) -> np.ndarray:
            own = copies.get(file, {})
            return np.array(list(map(self._number, questions, ((key, own.get(key, 0)) for key in keys[questions]))))

        self.of = {run: numbers(run.questions, _data_path(run)) for run in runs}

    def _number(self, question: Question, key: Hashable) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.questions)
            self.questions.append(question)
        number = self._numbers[key]
        self.questions[number] = finer(self.questions[number], question)
        return number

    def shared(self, one: Run, other: Run) -> list[tuple[int, int]]:
        """For each row that both have, its place in each."""
        _, ours, theirs = np.intersect1d(self.of[one], self.of[other], assume_unique=True, return_indices=True)
        return list(zip(ours.tolist(), theirs.tolist(), strict=True))


def _data_path(run: Run) -> str:
    return str((run.cell and run.cell.values.get("data_path")) or run.settings.get("data_path"))


def _copies_in_sweeps(
    runs: Sequence[Run], keys: Mapping[tuple[Question, ...], list[Hashable]]
) -> dict[str, dict[Hashable, int]]:
    """For each varied eval file and each of its rows, how many files of that sweep have such a row before it."""
    files: dict[tuple[Path, str], set[Hashable]] = {}
    for run in runs:
        if run.cell and "data_path" in run.cell.values:
            files.setdefault((run.folder.parent, _data_path(run)), set()).update(keys[run.questions])
    copies, seen = {}, defaultdict[Path, Counter[Hashable]](Counter)
    for (sweep, file), rows in files.items():
        copies[file] = {key: seen[sweep][key] for key in rows if key in seen[sweep]}
        seen[sweep].update(rows)
    return copies


@dataclass(eq=False)
class EvalSet:
    """Some rows, and the runs that answered just those or stopped on the way."""

    name: str
    rows: frozenset[int]
    fingerprint: Hashable
    runs: list[Run] = field(default_factory=list)

    def label(self, run: Run) -> str:
        """The run's name without the parts that all of the set's cells share."""
        return ",".join(part for part in run.name.split(",") if part not in self._shared_parts) or run.name

    @cached_property
    def _shared_parts(self) -> set[str]:
        parts = [set(run.name.split(",")) for run in self.runs if run.cell]
        return set.intersection(*parts) if parts else set()


def find_sets(runs: Sequence[Run], rows: Rows) -> list[EvalSet]:
    sets: list[EvalSet] = []
    set_of = {}
    for run in sorted(runs, key=lambda run: (run.is_partial, -len(run.questions))):
        own = frozenset(rows.of[run].tolist())
        if not (found := _set_for(run, own, sets)):
            sets.append(found := EvalSet(_name(run), own, run.fingerprint))
        found.rows |= own
        set_of[run] = found
    for run in runs:
        set_of[run].runs.append(run)
    sets = list(dict.fromkeys(set_of[run] for run in runs))
    names = Counter[str]()
    for found in sets:
        names[found.name] += 1
        if names[found.name] > 1:
            found.name += f" ({names[found.name]})"
    return sets


def _set_for(run: Run, own: frozenset[int], sets: list[EvalSet]) -> EvalSet | None:
    if not run.is_partial:
        return next((found for found in sets if own == found.rows), None)
    fits = [found for found in sets if own <= found.rows or (run.fingerprint and run.fingerprint == found.fingerprint)]
    whole = run.info.rows if run.info else 0
    return min(fits, key=lambda found: abs(len(found.rows) - whole), default=None)


def _name(run: Run) -> str:
    label = run.cell.labels.get("data_path") if run.cell else None
    name = label or Path(str(run.settings.get("data_path") or "eval set")).stem
    return f"{name} (sample)" if run.provenance["sample"] else name


def set_caveats(sets: Sequence[EvalSet]) -> Iterator[str]:
    for found in sets:
        files = {digest: run.name for run in found.runs if run.info and (digest := run.info.fingerprints.get("data"))}
        if len(files) > 1:
            first, second, *_ = files.values()
            yield (
                f"{first} and {second} read eval files that differ, but are ranked together, as their rows have the "
                "same ids, clips' names, questions and ground truths"
            )
    for one, other in combinations(sets, 2):
        if shared := len(one.rows & other.rows):
            yield (
                f"{one.name} ({len(one.rows):,} rows, as in {one.runs[0].name}) and {other.name} "
                f"({len(other.rows):,}, as in {other.runs[0].name}) share {shared:,} rows, but are ranked apart"
            )
