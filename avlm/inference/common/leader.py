"""Rank 0's duties to the run folder: plan the attempt, record it, and merge the journals."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from avlm.config.rank_environment import RankEnvironment
from avlm.config.settings import Settings
from avlm.console import say
from avlm.data.dataset import Dataset
from avlm.errors import RefusedError, StoppedError
from avlm.runs import folder
from avlm.runs.claims import WorkList
from avlm.runs.flight_log import MAX_CRASHES, clear_flight_logs, clips_in_crashes
from avlm.runs.info import Attempt, RunInfo, now
from avlm.runs.journal import JournalIndex, RowState
from avlm.runs.merge import publish_predictions
from avlm.runs.summary import Summary
from avlm.runs.timing import Phases

JOURNAL_DELAY_SECONDS = 90  # NFS may hide another node's new file for a minute


class Leader:
    """Planning changes nothing on disk, so a model that is then refused leaves an earlier run where it was."""

    def __init__(
        self, settings: Settings, place: RankEnvironment, dataset: Dataset, info: RunInfo, phases: Phases
    ) -> None:
        self._run_dir, self._info, self._phases = settings.run_dir, info, phases
        goes_on = settings.resume or _was_launched_by(self._run_dir, place.launch_id)
        self._earlier = folder.run_to_resume(self._run_dir, info) if goes_on else None
        answered = JournalIndex(self._run_dir, info.rows).answered() if self._earlier else bytes(info.rows)
        crashes = _crashes_so_far(self._run_dir, self._earlier.attempts[-1], place.launch_id) if self._earlier else {}
        self.work = WorkList.plan(dataset.groups, answered, crashes, is_resumed=self._earlier is not None)
        self.rows_before = sum(answered)
        self._attempt = Attempt(
            launch_id=place.launch_id, ranks=place.ranks, crashes=self.work.crashes, rows_done_before=self.rows_before
        )
        if self._earlier:
            say(f"resuming: {self.rows_before:,} of {info.rows:,} rows are answered already")

    @contextlib.contextmanager
    def attempt(self, details: dict[str, str]) -> Iterator[None]:
        if not self._earlier and (moved := folder.move_aside(self._run_dir)):
            say(f"an earlier run of this name was moved to {moved}")
        clear_flight_logs(self._run_dir)
        self._attempt.details = details
        self._info.attempts = [*(self._earlier.attempts if self._earlier else []), self._attempt]
        self._info.write(self._run_dir)
        self._started = time.monotonic()
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(OSError):
                self._record("stopped" if isinstance(error, KeyboardInterrupt | StoppedError | OSError) else "crashed")
            raise
        self._record("finished")

    def _record(self, outcome: str) -> None:
        self._attempt.ended, self._attempt.outcome = now(), outcome
        self._attempt.seconds = {phase: round(seconds, 3) for phase, seconds in self._phases.seconds.items()}
        self._info.write(self._run_dir)

    def merge(self, patient: bool) -> Summary:
        """`patient` allows for journals that other nodes wrote to a network file system."""
        rows = self._info.rows
        with self._phases.measure("merge"):
            deadline = time.monotonic() + JOURNAL_DELAY_SECONDS * patient
            while (counts := (index := JournalIndex(self._run_dir, rows)).counts())[RowState.LEFT]:
                if time.monotonic() >= deadline:
                    raise StoppedError(
                        f"every clip was finished, but the journals lack {counts[RowState.LEFT]:,} of {rows:,} rows. "
                        f"Is {self._run_dir} on a file system that all nodes share? --resume answers the rest."
                    )
                time.sleep(3)
            predictions = publish_predictions(index, self._run_dir)
        return Summary(
            predictions=predictions,
            rows=rows,
            answered=counts[RowState.ANSWERED] + counts[RowState.TRUNCATED],
            failed=counts[RowState.FAILED],
            truncated=counts[RowState.TRUNCATED],
            rows_per_second=(rows - self.rows_before) / (time.monotonic() - self._started),
            seconds=dict(self._phases.seconds),
        )


def _was_launched_by(run_dir: Path, launch_id: str | None) -> bool:
    """Then this attempt follows a crash or a requeue, and resumes unasked."""
    try:
        return launch_id is not None and any(past.launch_id == launch_id for past in RunInfo.read(run_dir).attempts)
    except RefusedError:
        return False


def _crashes_so_far(run_dir: Path, last: Attempt, launch_id: str | None) -> dict[int, int]:
    if launch_id is not None and last.launch_id == launch_id:
        return dict(Counter(last.crashes) + Counter(clips_in_crashes(run_dir)))
    # A new launch forgives what may have been a kill from outside. It retries proven killers only once the run has
    # finished, or a few of them would use up the restarts of every launch.
    return {clip: count for clip, count in last.crashes.items() if count >= MAX_CRASHES and last.outcome != "finished"}
