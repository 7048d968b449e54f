"""Rank 0's duties to a run folder: plan the attempt, record it, and merge the journals."""

import time
from collections import Counter
from pathlib import Path

from avlm.config.environment import RankEnvironment
from avlm.config.resolve import continue_format_1
from avlm.config.spec import RunSpec
from avlm.console import RunWarning, say, warn
from avlm.driver.format_1 import warn_of_finished_rows
from avlm.driver.inputs import Inputs
from avlm.errors import RefusedError, StoppedError
from avlm.runs import folder
from avlm.runs.claims import WorkList
from avlm.runs.crash_log import MAX_CRASHES, clear_crash_logs, clips_in_crashes
from avlm.runs.info import Attempt, RunInfo
from avlm.runs.journal import JournalIndex, RowState
from avlm.runs.lock import LockedFolder
from avlm.runs.merge import PREDICTIONS, publish_predictions
from avlm.runs.summary import Phases, Summary
from avlm.runs.sweep import SweepInfo

JOURNAL_DELAY_SECONDS = 90  # NFS may hide another node's new file for a minute


class Leader:
    """Rank 0's hold on a run folder. Planning changes nothing there, so a refused model leaves an earlier run be."""

    def __init__(
        self, inputs: Inputs, place: RankEnvironment, locked: LockedFolder, info: RunInfo, sweep: SweepInfo | None
    ) -> None:
        spec, dataset, sources = inputs.spec, inputs.dataset, inputs.sources
        assert dataset and sources
        self._locked, self._run_dir, self._info = locked, locked.pinned, info
        self._warnings = inputs.warnings  # they grow as the run goes on
        self._earlier = None
        if _goes_on(spec, place):
            self._earlier = folder.run_to_resume(self._run_dir, info, sources.unchanged_since_format_1, sweep)
        if self._earlier and self._earlier.format_version == 1:
            warn_of_finished_rows(spec, self._run_dir, dataset)
        index = JournalIndex(self._run_dir, info.rows) if self._earlier else None
        answered, self._counts = (index.answered(), index.counts()) if index else (bytes(info.rows), Counter())
        crashes = _crashes_so_far(self._run_dir, self._earlier.attempts[-1], place.launch_id) if self._earlier else {}
        self.work = WorkList.plan(dataset.groups, answered, crashes, is_resumed=self._earlier is not None)
        self.rows_before, self._rows_a_second = sum(answered), 0.0
        self._attempt = Attempt(
            launch_id=place.launch_id, ranks=place.ranks, crashes=self.work.crashes, rows_done_before=self.rows_before
        )
        if self._earlier:
            if spec.continues_format_1:
                warn("avlm 0.1 began this run, so it goes on with the audio tower and the settings that it recorded")
            if self.work.clips:
                _warn_of_other_versions(self._earlier.attempts[-1], self._attempt)

    @property
    def is_resumed(self) -> bool:
        return self._earlier is not None

    @property
    def was_finished(self) -> bool:
        """With every row answered, and its predictions in place."""
        is_merged = self._earlier and self._earlier.attempts[-1].outcome == "finished"
        return bool(is_merged) and not self.work.clips and (self._run_dir / PREDICTIONS).exists()

    def begin(self, phases: Phases) -> None:
        self._locked.require_in_place()
        if not self._earlier and (moved := folder.move_aside(self._run_dir)):
            say(f"an earlier run of this name was moved to {moved}")
        clear_crash_logs(self._run_dir)
        self._info.attempts = [*(self._earlier.attempts if self._earlier else []), self._attempt]
        self._write_info()
        self._started, self._phases = time.monotonic(), phases

    def note(self, details: dict[str, str], warnings: list[RunWarning]) -> None:
        """What some rank learnt when it made the model ready."""
        self._attempt.details = details
        self._warnings += warnings
        if self._info.attempts:
            self._write_info()

    def end(self, outcome: str) -> None:
        self._attempt.end(outcome, self._phases.seconds)
        if self._locked.is_at(self._run_dir):
            self._write_info()

    def _write_info(self) -> None:
        # An earlier attempt's answers stay, and so does what was said of them.
        kept = [warning for warning in self._earlier.warnings if warning.affects_scores] if self._earlier else []
        self._info.warnings = list(dict.fromkeys([*kept, *self._warnings]))
        self._info.write(self._run_dir)

    def require_in_place(self) -> None:
        self._locked.require_in_place()

    def merge(self, patient: bool) -> None:
        """`patient` allows for journals that other nodes wrote to a network file system."""
        rows = self._info.rows
        with self._phases.measure("merge"):
            self._locked.require_in_place()
            deadline = time.monotonic() + (JOURNAL_DELAY_SECONDS if patient else 0)
            while (counts := (index := JournalIndex(self._run_dir, rows)).counts())[RowState.LEFT]:
                if time.monotonic() >= deadline:
                    raise StoppedError(
                        f"every clip was finished, but the journals lack {counts[RowState.LEFT]:,} of {rows:,} rows. "
                        f"Is {self._locked.name} on a file system that all nodes share? --resume answers the rest."
                    )
                time.sleep(3)
            publish_predictions(index, self._run_dir)
            self._locked.require_in_place()
        self._counts, self._rows_a_second = counts, (rows - self.rows_before) / (time.monotonic() - self._started)

    def summary(self, phases: Phases) -> Summary:
        counts = self._counts
        return Summary(
            predictions=self._locked.name / PREDICTIONS,
            rows=self._info.rows,
            answered=counts[RowState.ANSWERED] + counts[RowState.TRUNCATED],
            failed=counts[RowState.FAILED],
            truncated=counts[RowState.TRUNCATED],
            rows_per_second=self._rows_a_second,
            seconds=dict(phases.seconds),
        )


def with_recorded_settings(spec: RunSpec, place: RankEnvironment) -> RunSpec:
    """Every rank looks for a format 1 run itself: a queued job's settings may be older than what its folder holds."""
    if not _goes_on(spec, place):
        return spec
    current = continue_format_1(spec)
    if spec.continues_format_1 and not current.continues_format_1:
        raise RefusedError(f"the run that was to be resumed is no longer in {spec.run_dir}")
    return current


def _goes_on(spec: RunSpec, place: RankEnvironment) -> bool:
    """An attempt that follows a crash or a requeue resumes unasked."""
    if spec.output.resume or place.launch_id is None:
        return spec.output.resume
    try:
        return any(past.launch_id == place.launch_id for past in RunInfo.read(spec.run_dir).attempts)
    except RefusedError:
        return False


def _warn_of_other_versions(last: Attempt, this: Attempt) -> None:
    """A resume by hand may follow an upgrade. Only a job is held to the libraries that it was submitted with."""
    changed = [name for name, version in this.versions.items() if last.versions.get(name, version) != version]
    if changed:
        changes = ", ".join(f"{name} {last.versions[name]} to {this.versions[name]}" for name in changed)
        warn(f"this run's answers come from before and after a change of {changes}", affects_scores=True)


def _crashes_so_far(run_dir: Path, last: Attempt, launch_id: str | None) -> dict[int, int]:
    if launch_id is not None and last.launch_id == launch_id:
        return dict(Counter(last.crashes) + Counter(clips_in_crashes(run_dir)))
    # A new launch forgives what may have been a kill from outside. It retries proven killers only once the run has
    # finished, or a few of them would use up the restarts of every launch.
    return {clip: count for clip, count in last.crashes.items() if count >= MAX_CRASHES and last.outcome != "finished"}
