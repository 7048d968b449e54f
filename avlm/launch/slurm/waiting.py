"""Follows jobs through the queue. A job's own files tell how it ended, and a failed squeue tells nothing."""

import time
from collections.abc import Callable, Iterator

from avlm.console import warn
from avlm.errors import ExitStatus, RunError
from avlm.launch.slurm.commands import SlurmUnreachableError
from avlm.launch.slurm.job_folder import JobFolder
from avlm.launch.slurm.state import unfinished
from avlm.runs.status import SubmittedJob

PATIENT_POLLS = 6
_SECONDS_ONCE_GONE = 5


def await_winner(entrants: list[SubmittedJob], seconds: float) -> SubmittedJob:
    """A race is over only when one of its jobs has started."""
    if len(entrants) == 1:
        return entrants[0]
    by_id, folder = {entrant.job_id: entrant for entrant in entrants}, JobFolder(entrants[0].folder)
    for _ in _polls_while_queued(entrants, seconds):
        if (winner_id := folder.winner()) in by_id:
            return by_id[winner_id]
    raise RunError(f"{name_jobs(entrants)} left the queue without starting; see {entrants[0].log.parent}")


def wait_for(job: SubmittedJob, seconds: float, on_poll: Callable[[], None] = lambda: None) -> tuple[int, str]:
    """The job's exit status after any requeues, and a sentence on its end."""
    folder = JobFolder(job.folder)
    for is_queued in _polls_while_queued([job], seconds):
        if is_queued:
            on_poll()
        elif folder.exit_status() not in (None, ExitStatus.STOPPED):  # a start that was requeued leaves that too
            break
    if (status := folder.exit_status()) is None:
        return ExitStatus.CRASHED, f"job {job.job_id} was cancelled in the queue, or killed; see {job.log}"
    cause = f"{cause}\n" if (cause := folder.cause()) else ""
    meaning = ": it was stopped, and RESUME=1 goes on" if status == ExitStatus.STOPPED else ""
    return status, f"{cause}job {job.job_id} ended with status {status}{meaning}; its log is {job.log}"


def _polls_while_queued(jobs: list[SubmittedJob], seconds: float) -> Iterator[bool]:
    """Whether any of the jobs may still be in the queue, until none has been for a few polls.

    A file that a job wrote may take that while to be seen here.
    """
    empty_polls = 0
    while empty_polls < PATIENT_POLLS:
        try:
            empty_polls = 0 if unfinished(jobs) else empty_polls + 1
        except SlurmUnreachableError as error:
            warn(f"{error}; asking again")
            empty_polls = 0
        yield empty_polls == 0
        time.sleep(min(seconds, _SECONDS_ONCE_GONE) if empty_polls else seconds)


def still_queued(jobs: list[SubmittedJob], seconds: float) -> list[SubmittedJob]:
    """Gives up if Slurm doesn't answer a few times in a row."""
    for _ in range(PATIENT_POLLS):
        try:
            return unfinished(jobs)
        except SlurmUnreachableError as error:
            warn(f"{error}; asking again")
            time.sleep(seconds)
    return unfinished(jobs)


def name_jobs(jobs: list[SubmittedJob]) -> str:
    return f"{'jobs' if len(jobs) > 1 else 'job'} {', '.join(job.job_id for job in jobs)}"
