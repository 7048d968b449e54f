"""Rank 0's duties to the job: it opens each run, watches over it, and merges it once all its clips are answered."""

import time
from collections.abc import Collection, Hashable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from avlm.console import RunWarning, say
from avlm.driver.failures import Failures
from avlm.driver.inputs import Inputs
from avlm.driver.leader import Leader
from avlm.driver.sweep_folder import SweepFolder
from avlm.driver.team import Team
from avlm.errors import RefusedError, StoppedError, by_cause
from avlm.runs import lock
from avlm.runs.claims import WorkList
from avlm.runs.crash_log import MAX_CRASHES
from avlm.runs.heartbeat import HeartbeatFile
from avlm.runs.info import RunInfo
from avlm.runs.job import JobSpec
from avlm.runs.summary import Phases, Summary

LOOK_SECONDS = 2


class Notes(BaseModel):
    """What a rank learnt when it made a run's model ready. Rank 0 may never do that itself."""

    details: dict[str, str]
    warnings: list[RunWarning]


class JobLeader:
    """As a context, it records how the attempt ended in every folder that is still open."""

    def __init__(self, job: JobSpec, team: Team, failures: Failures, locked: lock.LockedFolder, phases: Phases) -> None:
        self._job, self._team, self._failures, self._locked, self._phases = job, team, failures, locked, phases
        self._sweep = SweepFolder(job, team.place, locked) if job.sweep else None
        self._held = ExitStack()
        self._leaders: dict[int, Leader] = {}  # of the runs that have not failed
        self._open: set[int] = set()  # begun and not ended
        self._heartbeats: dict[int, HeartbeatFile] = {}
        self._noted: set[int] = set()
        self._merged: set[int] = set()
        self._given_up: dict[int, str | None] = {}  # None for a cell that was finished already
        self._is_recorded, self._next_look = False, 0.0
        self.rows = self.rows_before = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_stopped = isinstance(error, KeyboardInterrupt | StoppedError | RefusedError | OSError)
        outcome = "finished" if error is None else "stopped" if is_stopped else "crashed"
        with self._held, suppress(*([OSError] if error else [])):
            for number in sorted(self._open):
                self._end(number, outcome)
            if self._sweep and self._is_recorded:
                self._sweep.end(outcome, self._phases.seconds)

    def enter(self, number: int, inputs: Inputs, info: RunInfo) -> tuple[Path, WorkList]:
        """Takes the run's folder, and gives its pinned path and the work that is left."""
        locked = self._locked
        if self._sweep:
            locked = self._held.enter_context(lock.hold(inputs.spec.run_dir, holds_sweep=True))
            inputs = inputs._replace(spec=inputs.spec.with_values(resume=self._sweep.goes_on))
        leader = self._leaders[number] = Leader(inputs, self._team.place, locked, info, self._job.sweep)
        if self._sweep and leader.work.clips:
            self._heartbeats[number] = self._held.enter_context(HeartbeatFile(locked.pinned, 0, for_sweep=True))
        self.rows, self.rows_before = self.rows + info.rows, self.rows_before + leader.rows_before
        return locked.pinned, leader.work

    def record_plan(self, models: Mapping[int, Hashable]) -> Mapping[int, int]:
        """Takes the model of each run that has work, and gives the number of crashes while it was being loaded."""
        self._failures.refuse_unless_checked()
        if any(leader.is_resumed for leader in self._leaders.values()):
            say(f"resuming: {self.rows_before:,} of {self.rows:,} rows are answered already")
        if not self._sweep:
            return dict.fromkeys(models, 0)
        if self.rows > self.rows_before:
            self._sweep.set_comparison_aside()
        load_crashes = self._sweep.count_load_crashes(models)
        for number, count in load_crashes.items():
            if count >= MAX_CRASHES:
                cause = f"a rank died {count} times while loading this model; --resume tries it again"
                self._sweep.note_failure(number, cause)  # at once, since the first load may end this attempt too
                with self._failures.guard(number):
                    raise RefusedError(cause)
            elif count:
                say(f"{self._job.cell_names[number]} goes last, because a rank died while loading its model")
        self._sweep.write()
        self._is_recorded = True
        return load_crashes

    def begin(self) -> None:
        """A sweep leaves a finished cell as it is, however often it is resumed."""
        self._take_notes()
        for number, leader in self._leaders.items():
            if not (self._sweep and leader.was_finished):
                with self._failures.guard(number):
                    leader.begin(self._phases)
                    self._open.add(number)
        for heartbeat in self._heartbeats.values():
            heartbeat.announce("answering")
        self._started = time.monotonic()
        self.watch()

    def rows_before_in(self, number: int) -> int:
        return leader.rows_before if (leader := self._leaders.get(number)) else 0

    def watch(self, at_once: bool = False) -> None:
        """Notices other ranks' notes and failures, and folders that were moved. It may be called at any rate."""
        if not at_once and time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + LOOK_SECONDS
        self._locked.require_in_place()
        self._take_notes()
        for number in range(len(self._job.runs)):
            if number in self._open:
                with self._failures.guard(number):
                    self._leaders[number].require_in_place()
            if number not in self._given_up and (cause := self._failures.cause(number)):
                self._give_up(number, cause)

    def _take_notes(self) -> None:
        keys = self._team.store.keys
        for number in self._leaders.keys() - self._noted:
            if keys.check([f"notes/{number}"]):
                notes = Notes.model_validate_json(keys.get(f"notes/{number}"))
                self._leaders[number].note(notes.details, notes.warnings)
                self._noted.add(number)

    def _give_up(self, number: int, cause: str) -> None:
        assert self._sweep
        if number in self._merged or (number not in self._leaders and self._sweep.is_past_needing(number)):
            self._given_up[number] = None
            return
        self._given_up[number] = cause
        say(f"{self._job.cell_names[number]} failed, and the other cells go on: {cause}", style="red")
        self._sweep.note_failure(number, cause)
        if number in self._open:
            self._end(number, "stopped")
        self._leaders.pop(number, None)

    def _end(self, number: int, outcome: str) -> None:
        self._open.remove(number)
        self._leaders[number].end(outcome)
        if heartbeat := self._heartbeats.pop(number, None):
            heartbeat.end()

    def are_answered(self, runs: Collection[int]) -> bool:
        """Or have failed."""
        self.watch()
        return all(map(self._has_all_clips, self._open.intersection(runs)))

    def _has_all_clips(self, number: int) -> bool:
        return self._team.add(f"finished clips/{number}", 0) == len(self._leaders[number].work.clips)

    def merge_answered(self) -> None:
        answered = list(filter(self._has_all_clips, sorted(self._open)))
        self.watch(at_once=True)
        for number in filter(self._open.__contains__, answered):
            with self._failures.guard(number):
                self._leaders[number].merge(patient=self._team.size > self._team.place.local_ranks)
                self._end(number, "finished")
                self._merged.add(number)

    def summary(self) -> Summary:
        if not self._sweep:
            return self._leaders[0].summary(self._phases)
        self.watch(at_once=True)
        names = self._job.cell_names
        cells = {names[number]: leader.summary(self._phases) for number, leader in sorted(self._leaders.items())}
        failed_cells = {names[number]: cause for number, cause in sorted(self._given_up.items()) if cause}
        if len(failed_cells) == len(names):
            raise RefusedError(f"every cell failed.\n{by_cause(failed_cells)}")
        rows_now = sum(cells[names[number]].rows - leader.rows_before for number, leader in self._leaders.items())
        return Summary.of_cells(
            self._locked.name, cells, failed_cells, rows_now / (time.monotonic() - self._started), self._phases
        )
