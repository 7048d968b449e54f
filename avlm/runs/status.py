"""A run's progress, read from its folder alone, and the note by which a job is found before it has started."""

import contextlib
from collections.abc import Container
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter

from avlm.errors import RefusedError
from avlm.runs.files import publish_text
from avlm.runs.heartbeat import DEAD_SECONDS, STATUS, Heartbeat, read_heartbeats
from avlm.runs.info import RUN_INFO, Attempt, RunInfo, now
from avlm.runs.journal import JournalIndex, RowState
from avlm.runs.sweep import Cell, SweepInfo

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


class CellStatus(BaseModel):
    """One run of a sweep."""

    name: str
    state: str  # a run's, or "failed" if the sweep gave it up
    cause: str | None = None
    rows: int | None = None
    answered: int = 0
    failed: int = 0
    left: int | None = None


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
    cells: list[CellStatus] = []  # of a sweep, whose counts are their totals


def read_attempts(folder: Path) -> list[Attempt]:
    """A sweep's or a run's."""
    info = SweepInfo.find(folder) or (RunInfo.read(folder) if (folder / RUN_INFO).exists() else None)
    return info.attempts if info else []


def read_status(run_dir: Path, jobs_without_ranks: Container[str] = ()) -> RunStatus:
    """A rank that is killed can't say so. One of those Slurm jobs counts as silent at once."""
    if not run_dir.is_dir():
        raise RefusedError(f"{run_dir} is not a folder")
    beats = read_heartbeats(run_dir)
    ranks = [_rank_status(beat, beat.slurm_job_id in jobs_without_ranks) for beat in beats]
    live = {rank.state for rank in ranks} - {"ended", "silent"}
    if sweep := SweepInfo.find(run_dir):
        cells, attempts = (
            [_cell_status(run_dir / cell.name, cell, jobs_without_ranks) for cell in sweep.cells],
            sweep.attempts,
        )
        answered, failed = sum(cell.answered for cell in cells), sum(cell.failed for cell in cells)
        left = sum(cell.left or 0 for cell in cells)
    elif not (run_dir / RUN_INFO).exists() and (run_dir / "status").is_dir():
        return RunStatus(state="loading" if live else "not started", ranks=ranks)
    else:
        info = RunInfo.read(run_dir)
        counts, cells, attempts = JournalIndex(run_dir, info.rows).counts(), [], info.attempts
        answered, failed = counts[RowState.ANSWERED] + counts[RowState.TRUNCATED], counts[RowState.FAILED]
        left = counts[RowState.LEFT]
    rate = _rate(beats)
    return RunStatus(
        state="loading" if live == {"loading"} else "running" if live else attempts[-1].outcome or "dead",
        rows=answered + failed + left,
        answered=answered,
        failed=failed,
        left=left,
        rows_per_second=rate,
        seconds_to_go=left / rate if live and rate else None,
        attempts=len(attempts),
        ranks=ranks,
        cells=cells,
    )


def _cell_status(run_dir: Path, cell: Cell, jobs_without_ranks: Container[str]) -> CellStatus:
    try:
        run = read_status(run_dir, jobs_without_ranks) if run_dir.is_dir() else RunStatus(state="not started")
    except RefusedError as error:
        run = RunStatus(state="failed", cause=str(error))
    if cell.error and run.state not in ("finished", "running"):  # it may have been resumed alone since
        run.state, run.cause = "failed", cell.error
    return CellStatus(name=cell.name, **run.model_dump(include=set(CellStatus.model_fields)))


def _rank_status(beat: Heartbeat, is_gone: bool) -> RankStatus:
    age = beat.age()
    state = "silent" if beat.state != "ended" and (is_gone or age > DEAD_SECONDS) else beat.state
    return RankStatus.model_validate(beat.model_dump() | {"state": state, "seconds_since_sign": round(age, 1)})


def _rate(beats: list[Heartbeat]) -> float | None:
    """Each rank's own clock times its rows, since the nodes' clocks may differ."""
    rates = [beat.rows / (beat.time - beat.answering_since) for beat in beats if beat.answering_since and beat.rows]
    return sum(rates) if rates else None
