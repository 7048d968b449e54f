"""A whole comparison, from the folders to all that its tables, spreadsheet and page show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from avlm.errors import RefusedError
from avlm.evals.cells import why_no_predictions
from avlm.evals.choices.grading import Standing
from avlm.evals.comparison.measures import JUDGE
from avlm.evals.comparison.members import Member, find_members
from avlm.evals.comparison.ranking import Ranking, rank
from avlm.evals.comparison.runs import Run, RunReader
from avlm.evals.comparison.sets import EvalSet, Rows, find_sets, set_caveats
from avlm.evals.comparison.settings import Differences, compared_keys, unvaried_differences, why_another_run
from avlm.evals.figures import list_counts, list_runs
from avlm.progress import Progress


@dataclass(frozen=True)
class Comparison:
    """Some runs, read by one rule and ranked on each eval set."""

    folders: Sequence[Path]
    strict: bool
    fields: list[str]  # that the user asked to split by
    members: list[Member]
    absent: dict[str, str]  # the cells without predictions, and why
    runs: list[Run]
    rows: Rows
    sets: list[EvalSet]
    rankings: list[Ranking]

    @property
    def has_sweep(self) -> bool:
        return any(member.cell for member in self.members)

    @property
    def rule(self) -> str:
        return "strict" if self.strict else "careful"

    @cached_property
    def unvaried(self) -> Differences:
        """What other folders compare must not hide a difference within a sweep."""
        sweeps: dict[Path, list[Run]] = {}
        for run in filter(lambda run: run.cell, self.runs):
            sweeps.setdefault(run.folder.parent, []).append(run)
        found: Differences = {}
        for runs in (*sweeps.values(), self.runs):
            found |= unvaried_differences(runs, self.sets, compared_keys(run.cell for run in runs))
        return found

    def name_runs(self, runs: Sequence[Run]) -> str:
        if len(runs) == len(self.runs) > 2:
            return "every run"
        return list_runs([run.name for run in runs], 3)

    def caveats(self) -> list[str]:
        """What several runs share is said once."""
        absent: dict[str, list[str]] = {}
        for name, reason in self.absent.items():
            absent.setdefault(reason, []).append(name)
        shared: dict[str, list[Run]] = {}
        for run in self.runs:
            for caveat in run.caveats:
                shared.setdefault(caveat, []).append(run)
        return [
            *(f"no scores for {list_runs(names)}: {reason}" for reason, names in absent.items()),
            *self._on_settings(),
            *(f"{self.name_runs(runs)}: {caveat}" for caveat, runs in shared.items()),
            *self._on_failed_rows(),
            *set_caveats(self.sets),
            *(caveat for ranking in self.rankings for caveat in ranking.caveats()),
            *self._on_judges(),
        ]

    def _on_settings(self) -> Iterator[str]:
        for key, by_value in self.unvaried.items():
            values = [f"{value} (in {self.name_runs(runs)})" for value, runs in by_value.items()]
            more = f" and {len(values) - 4} more values" if len(values) > 4 else ""
            what = "without being varied" if self.has_sweep else "between the runs"
            yield f"{key} differs {what}: {', '.join(values[:4])}{more}"
        unknown = [run for run in self.runs if not run.info]
        if unknown and len(self.runs) > 1:
            yield f"{self.name_runs(unknown)}: no settings were recorded, so any may differ"

    def _on_failed_rows(self) -> Iterator[str]:
        """A run may be behind only because a disk failed it."""
        counts: dict[str, int] = {}
        for eval_set in self.sets:
            failed = {run: self._failed_rows(run) for run in eval_set.runs if not run.is_partial}
            in_all = set.intersection(*failed.values()) if failed else set()
            counts |= {run.name: len(rows - in_all) for run, rows in failed.items()}
        if listed := list_counts(counts):
            yield f"rows failed that other runs answered, and count against their runs: {listed}"

    def _failed_rows(self, run: Run) -> set[int]:
        numbered = zip(self.rows.of[run].tolist(), run.answers, strict=True)
        return {number for number, answer in numbered if answer.outcome == Standing.FAILED}

    def _on_judges(self) -> Iterator[str]:
        if len({run.judge for run in self.runs if JUDGE in run.figures}) > 1:
            yield "the runs had different judges or prompts, so their open-ended scores can't be compared across those"
        unjudged = [run for run in self.runs if run.open_ended and JUDGE not in run.figures]
        if unjudged and any(JUDGE in run.figures for run in self.runs):
            yield f"{self.name_runs(unjudged)}: not judged, so not ranked on the open-ended rows"


def gather(folders: Sequence[Path], strict: bool = False, by: Sequence[str] = ()) -> Comparison:
    members, reader = find_members(folders), RunReader(strict, by)
    runs, absent = [], {}
    with Progress("reading", len(members), "runs") as progress:
        for member in members:
            found = reader.read(member) if member.is_named else _read_if_there(member, reader)
            if isinstance(found, Run):
                runs.append(found)
            else:
                absent[member.name] = found
            progress.advance()
    if not runs:
        reasons = list_runs([f"{name} ({reason})" for name, reason in absent.items()], 3)
        raise RefusedError(f"no run in {folders[0]} has predictions yet: {reasons or 'it lists none'}")
    reader.require_fields()
    rows = Rows(runs)
    sets = find_sets(runs, rows)
    rankings = [ranking for eval_set in sets for ranking in rank(eval_set, rows)]
    return Comparison(folders, strict, list(dict.fromkeys(by)), members, absent, runs, rows, sets, rankings)


def _read_if_there(member: Member, reader: RunReader) -> Run | str:
    """The run, or why there is none: its trouble doesn't stop the others."""
    try:
        if reason := why_no_predictions(member.folder, member.cell):
            return reason
        run = reader.read(member)
        return (member.cell and why_another_run(run, member.cell)) or run
    except (RefusedError, OSError) as error:
        return f"unreadable: {error}"
