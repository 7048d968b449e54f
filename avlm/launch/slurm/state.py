"""What Slurm says about a run folder's jobs."""

from pathlib import Path

from avlm.launch.slurm import commands
from avlm.launch.slurm.job_folder import JobFolder
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.status import JobStatus, RunStatus
from avlm.runs.submission import SubmittedJob, read_submitted


def unfinished(jobs: list[SubmittedJob]) -> list[SubmittedJob]:
    entries = commands.queue([job.job_id for job in jobs])
    return [job for job in jobs if (entry := _entry_of(job, entries)) and not entry.has_ended]


def _entry_of(job: SubmittedJob, entries: dict[str, commands.QueueEntry]) -> commands.QueueEntry | None:
    """Ids come round again, and another cluster that shares the disk has its own."""
    entry = entries.get(job.job_id)
    return entry if entry and entry.name.strip() == job.name.strip() else None


def with_slurm_state(run: RunStatus, run_dir: Path) -> RunStatus:
    submitted = read_submitted(run_dir)
    # Ranks may also run in a shell, or in a job that the user wrote.
    others = {rank.slurm_job_id for rank in run.ranks if rank.slurm_job_id} - {job.job_id for job in submitted}
    try:
        entries, absent = commands.queue([*(job.job_id for job in submitted), *others]), "ENDED"
    except commands.SlurmUnreachableError:
        entries, absent = {}, "UNKNOWN"

    jobs = [_describe(job_id, entries.get(job_id), absent) for job_id in sorted(others)]
    for job in submitted:
        entry, folder = _entry_of(job, entries), JobFolder(job.folder)
        status = _describe(job.job_id, entry, absent)
        status.account, status.log = job.account, job.log
        if entry is None or entry.has_ended:
            if folder.winner() not in (None, job.job_id) or _is_superseded(job, run_dir):
                continue
            status.exit_status = folder.exit_status()
        jobs.append(status)

    states = {job.state for job in jobs if job.log}
    state = run.state
    if state not in ("loading", "running", "finished") and "RUNNING" in states:
        state = "starting"
    elif "PENDING" in states and "RUNNING" not in states and state not in ("loading", "running"):
        state = "queued"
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


def _is_superseded(job: SubmittedJob, run_dir: Path) -> bool:
    """Whether something else has run in the folder since."""
    attempts = RunInfo.read(run_dir).attempts if (run_dir / RUN_INFO).exists() else []
    return any(last.started > job.submitted and last.launch_id != job.folder.name for last in attempts[-1:])
