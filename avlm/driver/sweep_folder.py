"""Rank 0's duties to a sweep's folder: set an earlier sweep aside or go on with it, and keep sweep.json true."""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress

from avlm.config.environment import RankEnvironment
from avlm.console import say, warn
from avlm.errors import RefusedError
from avlm.runs.crash_log import MAX_CRASHES, clips_in_crashes, take_load_marks
from avlm.runs.folder import move_aside, set_aside, sweep_to_resume
from avlm.runs.info import Attempt
from avlm.runs.job import JobSpec
from avlm.runs.lock import LockedFolder
from avlm.runs.status import read_status
from avlm.runs.sweep import SCORES_CSV, Cell, SweepInfo


class SweepFolder:
    """A new sweep clears the folder at once, so that no cell that fails can leave an earlier sweep's answers there."""

    def __init__(self, job: JobSpec, place: RankEnvironment, locked: LockedFolder) -> None:
        assert job.sweep
        self._job, self._locked = job, locked
        self._cells = [cell.model_copy() for cell in job.sweep.cells]
        self._attempt = Attempt(launch_id=place.launch_id, ranks=place.ranks)
        self.goes_on = job.common.output.resume or self._was_begun_by(place.launch_id)
        earlier = sweep_to_resume(locked.pinned, job.sweep.varied) if self.goes_on else None
        if not self.goes_on and (moved := move_aside(locked.pinned, job.cell_names)):
            say(f"an earlier run of this name was moved to {moved}")
        for cell in earlier.cells if earlier else []:
            if cell.name not in job.cell_names and not self._is_finished(cell):
                cell.error = cell.error or "it is unfinished, and no longer among the sweep's values"
                warn(f"{cell.name} is not answered: {cell.error}")
        self._load_crashes = {cell.name: cell.load_crashes for cell in earlier.cells} if earlier else {}
        self._info = SweepInfo(
            varied=job.sweep.varied,
            cells=_with_earlier(self._cells, earlier.cells if earlier else []),
            attempts=[*(earlier.attempts if earlier else []), self._attempt],
        )

    def _was_begun_by(self, launch_id: str | None) -> bool:
        """An attempt that follows a crash or a requeue resumes unasked."""
        with suppress(RefusedError):
            earlier = SweepInfo.find(self._locked.pinned)
            return bool(earlier and launch_id and any(past.launch_id == launch_id for past in earlier.attempts))
        return False

    def count_load_crashes(self, models: Mapping[int, Hashable]) -> dict[int, int]:
        """How often a rank has died while loading each run's model. Whatever is forgiven, a suspect stays one."""
        cells = {number: self._cells[number] for number in models}
        folders = {number: self._locked.pinned / cell.name for number, cell in cells.items()}
        blamed = {models[number] for number, folder in folders.items() if take_load_marks(folder)}
        launches = [attempt.launch_id for attempt in self._info.attempts[-2:]]
        is_restart = self._attempt.launch_id and launches == [self._attempt.launch_id] * 2
        # A new launch may have more memory, and a clip that kills its rank takes ranks that are still loading with it.
        deserves_a_try = not is_restart or any(map(clips_in_crashes, folders.values()))
        for number, cell in cells.items():
            count = self._load_crashes.get(cell.name, 0) + (models[number] in blamed)
            if not blamed and count < MAX_CRASHES:  # or kills from outside would add up over a long job
                count = min(count, 1)
            cell.load_crashes = min(count, MAX_CRASHES - 1) if deserves_a_try else count
        return {number: cell.load_crashes for number, cell in cells.items()}

    def is_past_needing(self, number: int) -> bool:
        """Whether the cell was finished before training deleted its checkpoint."""
        weights = self._job.runs[number].weights
        paths = filter(None, (weights.model_path, weights.adapter_path, weights.shown_like))
        is_there = all(os.path.exists(path) for path in paths if os.path.isabs(path))  # noqa: PTH110, PTH117 (never raise)
        return not is_there and self._is_finished(self._cells[number])

    def _is_finished(self, cell: Cell) -> bool:
        with suppress(RefusedError):
            return read_status(self._locked.pinned / cell.name).state == "finished"
        return False

    def set_comparison_aside(self) -> None:
        """It names the best of the answers so far."""
        folder = self._locked.pinned
        if files := [folder / name for name in (SCORES_CSV, "report.html") if (folder / name).exists()]:
            say(f"there are rows to answer, so the earlier comparison was moved to {set_aside(folder, files)}")

    def note_failure(self, number: int, cause: str) -> None:
        self._cells[number].error = cause
        self.write()

    def end(self, outcome: str, seconds: dict[str, float]) -> None:
        self._attempt.end(outcome, seconds)
        self.write()

    def write(self) -> None:
        if self._locked.is_at(self._locked.pinned):
            self._info.write(self._locked.pinned)


def _with_earlier(cells: list[Cell], earlier: list[Cell]) -> list[Cell]:
    """A cell stays in the list, and in its place, after its checkpoint is gone."""
    merged, place = list(cells), 0
    for cell in earlier:
        names = [known.name for known in merged]
        if cell.name in names:
            place = names.index(cell.name) + 1
        else:
            merged.insert(place, cell)
            place += 1
    return merged
