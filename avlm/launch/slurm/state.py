"""What Slurm says about a run folder's jobs."""

from pathlib import Path

from avlm.launch.slurm import commands
from avlm.launch.slurm.job_folder import JobFolder
from avlm.runs.heartbeat import read_signs
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.status import JobStatus, RunStatus, read_status
from avlm.runs.submission import SubmittedJob, read_submitted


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
    others = {sign.slurm_job_id for sign in read_signs(run_dir) if sign.slurm_job_id} - {
        job.job_id for job in submitted
    }
    try:
        entries, absent = commands.queue([*(job.job_id for job in submitted), *others]), "ENDED"
    except commands.SlurmUnreachableError:
        entries, absent = {}, "UNKNOWN"

    gone = {job_id for job_id, entry in entries.items() if entry.has_ended or entry.state == "PENDING"}
    run = read_status(run_dir, jobs_without_ranks=gone)
    attempts = RunInfo.read(run_dir).attempts if (run_dir / RUN_INFO).exists() else []
    jobs = [_describe(job_id, entries.get(job_id), absent) for job_id in sorted(others)]
    upcoming = set()
    for job in submitted:
        entry, folder = _entry_of(job, entries), JobFolder(job.folder)
        ran_last = bool(attempts) and attempts[-1].launch_id == folder.launch_id
        status = _describe(job.job_id, entry, absent)
        status.account, status.log = job.account, job.log
        if entry is None or entry.has_ended:
            is_superseded = not ran_last and any(attempt.started > job.submitted for attempt in attempts)
            if is_superseded or folder.winner() not in (None, job.job_id):
                continue
            status.exit_status = folder.exit_status()
        elif not (ran_last and run.state == "finished"):
            upcoming.add(entry.state)
        jobs.append(status)

    state = run.state
    if state not in ("loading", "running"):  # no rank is alive, so the folder tells only of the past
        state = "starting" if "RUNNING" in upcoming else "queued" if "PENDING" in upcoming else state
    return run.model_copy(update={"state": state, "slurm_jobs": jobs})


def _describe(job_id: str, entry: commands.QueueEntry | None, absent: str) -> JobStatus:
    if entry is None:
        return JobStatus(job_id=job_id, state=absent)
    return JobStatus(
        job_id=job_id,
        state=entry.state,
        reason=None if entry.reason == "None" else entry.reason,
        nodes=entry.nodes or None,
        time_left=entry.time_left if entry.state == "RUNNING" else None,
    )
