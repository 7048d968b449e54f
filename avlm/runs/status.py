"""A run's progress, read from its folder alone, and the note by which a job is found before it has started."""

import contextlib
from collections.abc import Container
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter

from avlm.errors import RefusedError
from avlm.runs.files import publish_text
from avlm.runs.heartbeat import DEAD_SECONDS, STATUS, Heartbeat, read_heartbeats
from avlm.runs.info import RUN_INFO, RunInfo, now
from avlm.runs.journal import JournalIndex, RowState

NOTE = "submitted.json"


class SubmittedJob(BaseModel):
    """A Slurm job that was queued for this run folder."""

    job_id: str
    name: str
    account: str | None
    log: Path
    folder: Path  # where the job leaves its exit status
    resumes: bool = False  # else the rows that the folder holds before the job starts are another run's
    submitted: datetime = Field(default_factory=now)


_JOBS = TypeAdapter(list[SubmittedJob])


def read_submitted(run_dir: Path) -> list[SubmittedJob]:
    with contextlib.suppress(OSError, ValueError):
        return _JOBS.validate_json((run_dir / STATUS / NOTE).read_bytes())
    return []


def write_submitted(run_dir: Path, jobs: list[SubmittedJob]) -> None:
    publish_text(run_dir / STATUS / NOTE, _JOBS.dump_json(jobs, indent=2).decode())


class RankStatus(BaseModel):
    """A rank, as its heartbeat shows it."""

    rank: int
    state: str  # a heartbeat's state, or "silent"
    host: str
    rows: int
    seconds_since_sign: float
    slurm_job_id: str | None


class JobStatus(BaseModel):
    """A job, as Slurm and its folder show it."""

    job_id: str
    state: str  # Slurm's; ENDED once it has forgotten the job, and UNKNOWN if it can't be asked from here
    reason: str | None = None
    nodes: str | None = None
    time_left: str | None = None
    account: str | None = None
    exit_status: int | None = None
    log: Path | None = None
    cause: str | None = None  # why it was refused, or ended early


class EarlierRun(BaseModel):
    """A run whose files are still in the folder, because the job that is to replace it has written none."""

    state: str
    rows: int
    answered: int
    failed: int


class RunStatus(BaseModel):
    """What `avlm status` prints."""

    # not started, loading, running, finished, stopped, crashed or dead; of a job, also queued, starting or refused
    state: str
    cause: str | None = None  # of that state, if a Slurm job gave one
    rows: int | None = None
    answered: int = 0
    failed: int = 0
    left: int | None = None
    rows_per_second: float | None = None
    seconds_to_go: float | None = None
    attempts: int = 0
    ranks: list[RankStatus] = []
    slurm_jobs: list[JobStatus] = []
    earlier_run: EarlierRun | None = None


def read_status(run_dir: Path, jobs_without_ranks: Container[str] = ()) -> RunStatus:
    """A rank that is killed can't say so. One of those Slurm jobs counts as silent at once."""
    if not run_dir.is_dir():
        raise RefusedError(f"{run_dir} is not a folder")
    beats = read_heartbeats(run_dir)
    ranks = [_rank_status(beat, beat.slurm_job_id in jobs_without_ranks) for beat in beats]
    live = {rank.state for rank in ranks} - {"ended", "silent"}
    if not (run_dir / RUN_INFO).exists() and (run_dir / "status").is_dir():
        return RunStatus(state="loading" if live else "not started", ranks=ranks)

    info = RunInfo.read(run_dir)
    counts = JournalIndex(run_dir, info.rows).counts()
    left = counts[RowState.LEFT]
    rate = _rate(beats)
    return RunStatus(
        state="loading" if live == {"loading"} else "running" if live else info.attempts[-1].outcome or "dead",
        rows=info.rows,
        answered=counts[RowState.ANSWERED] + counts[RowState.TRUNCATED],
        failed=counts[RowState.FAILED],
        left=left,
        rows_per_second=rate,
        seconds_to_go=left / rate if live and rate else None,
        attempts=len(info.attempts),
        ranks=ranks,
    )


def _rank_status(beat: Heartbeat, is_gone: bool) -> RankStatus:
    age = beat.age()
    state = "silent" if beat.state != "ended" and (is_gone or age > DEAD_SECONDS) else beat.state
    return RankStatus.model_validate(beat.model_dump() | {"state": state, "seconds_since_sign": round(age, 1)})


def _rate(beats: list[Heartbeat]) -> float | None:
    """Each rank's own clock times its rows, since the nodes' clocks may differ."""
    rates = [beat.rows / (beat.time - beat.answering_since) for beat in beats if beat.answering_since and beat.rows]
    return sum(rates) if rates else None
