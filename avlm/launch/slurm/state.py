"""What Slurm says about a run folder's jobs."""

from pathlib import Path

from avlm.errors import FINISHED, ExitStatus
from avlm.launch.slurm import commands
from avlm.launch.slurm.job_folder import JobFolder
from avlm.runs.heartbeat import read_heartbeats
from avlm.runs.info import Attempt
from avlm.runs.status import EarlierRun, JobStatus, RunStatus, SubmittedJob, read_attempts, read_status, read_submitted

_STATES: dict[int, str] = {ExitStatus.REFUSED: "refused", ExitStatus.STOPPED: "stopped"}


def unfinished(jobs: list[SubmittedJob]) -> list[SubmittedJob]:
    entries = commands.queue([job.job_id for job in jobs])
    return [job for job in jobs if (entry := _entry_of(job, entries)) and not entry.has_ended]


def _entry_of(job: SubmittedJob, entries: dict[str, commands.QueueEntry]) -> commands.QueueEntry | None:
    """Ids come round again, and another cluster that shares the disk has its own."""
    entry = entries.get(job.job_id)
    return entry if entry and entry.name.strip() == job.name.strip() else None


def read_status_with_slurm(run_dir: Path) -> RunStatus:
    submitted = read_submitted(run_dir)
    # Ranks may also run in a shell, or in a job that the user wrote.
    others = {beat.slurm_job_id for beat in read_heartbeats(run_dir) if beat.slurm_job_id}
    others -= {job.job_id for job in submitted}
    try:
        entries, absent = commands.queue([*(job.job_id for job in submitted), *others]), "ENDED"
    except commands.SlurmUnreachableError:
        entries, absent = {}, "UNKNOWN"

    gone = {job_id for job_id, entry in entries.items() if entry.has_ended or entry.state == "PENDING"}
    run = read_status(run_dir, jobs_without_ranks=gone)
    attempts = read_attempts(run_dir)
    jobs = [_describe(job_id, entries.get(job_id), absent) for job_id in sorted(others)]
    upcoming = set()
    newest = None
    for job in submitted:
        entry, folder = _entry_of(job, entries), JobFolder(job.folder)
        is_last = ran_last(job, attempts)
        status = _describe(job.job_id, entry, absent)
        status.account, status.log = job.account, job.log
        if entry is None or entry.has_ended:
            if _is_superseded(job, attempts) or folder.winner() not in (None, job.job_id):
                continue
            status.exit_status, status.cause = folder.exit_status(), folder.cause()
        elif not (is_last and run.state == "finished"):
            upcoming.add(entry.state)
        jobs.append(status)
        newest = job

    state, cause = run.state, None
    if state not in ("loading", "running"):  # no rank is alive, so the folder tells only of the past
        if "RUNNING" in upcoming:
            state = "starting"
        elif "PENDING" in upcoming:
            state = "queued"
        elif newest:
            state, cause = _state_after(newest, jobs[-1], attempts) or state, jobs[-1].cause
    if newest and run.state != "running" and not newest.resumes and not _has_run(newest, attempts):
        run = _as_earlier_run(run, attempts)
    return run.model_copy(update={"state": state, "cause": cause, "slurm_jobs": jobs})


def ran_last(job: SubmittedJob, attempts: list[Attempt]) -> bool:
    return _has_run(job, attempts[-1:])


def _has_run(job: SubmittedJob, attempts: list[Attempt]) -> bool:
    return any(attempt.launch_id == JobFolder(job.folder).launch_id for attempt in attempts)


def _is_superseded(job: SubmittedJob, attempts: list[Attempt]) -> bool:
    """Whether another run has used the folder since this job left the queue."""
    if not attempts or ran_last(job, attempts):
        return False
    last, folder = attempts[-1], JobFolder(job.folder)
    if ended := folder.ended():
        return last.started > ended or folder.exit_status() in FINISHED
    return (last.ended or last.started) > job.submitted


def _state_after(job: SubmittedJob, status: JobStatus, attempts: list[Attempt]) -> str | None:
    """What became of a job that isn't seen in the queue. None if the run's own record tells it."""
    if ran_last(job, attempts) or status.exit_status in FINISHED:
        return "refused" if status.exit_status == ExitStatus.REFUSED else None
    if status.exit_status is not None:
        return _STATES.get(status.exit_status, "crashed")
    if JobFolder(job.folder).winner() is None:
        return "not started"
    return "starting" if status.state == "UNKNOWN" else "dead"


def _as_earlier_run(run: RunStatus, attempts: list[Attempt]) -> RunStatus:
    """Sets the folder's counts apart, so that they can't pass for those of a job that has answered nothing."""
    if run.rows is None:
        return run
    earlier = EarlierRun(state=attempts[-1].outcome or "dead", rows=run.rows, answered=run.answered, failed=run.failed)
    return RunStatus(state=run.state, ranks=run.ranks if run.state == "loading" else [], earlier_run=earlier)


def _describe(job_id: str, entry: commands.QueueEntry | None, absent: str) -> JobStatus:
    if entry is None:
        return JobStatus(job_id=job_id, state=absent)
    reason = None if entry.reason == "None" else entry.reason
    time_left = entry.time_left if entry.state == "RUNNING" else None
    return JobStatus(job_id=job_id, state=entry.state, reason=reason, nodes=entry.nodes or None, time_left=time_left)
