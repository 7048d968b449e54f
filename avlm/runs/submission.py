"""The note that `avlm submit` leaves in a run folder, so that a job can be found before it has started."""

import contextlib
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter

from avlm.runs.files import publish
from avlm.runs.heartbeat import STATUS
from avlm.runs.info import now

NOTE = "submitted.json"


class SubmittedJob(BaseModel):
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
    with publish(run_dir / STATUS / NOTE) as file:
        file.write(_JOBS.dump_json(jobs, indent=2))
