"""A pipeline's folder. Whoever sees it can watch or stop the pipeline, from any login node."""

import os
import platform
import time
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from avlm.errors import RefusedError
from avlm.runs.files import publish_text, writing_to
from avlm.runs.heartbeat import DEAD_SECONDS
from avlm.runs.info import now
from avlm.runs.nfs import has_appeared
from avlm.runs.status import SubmittedJob
from avlm.workflow.settings import Stage

RECORD = "pipeline.json"
_STOP = "stop_requested"


def _birth_of(pid: int) -> int | None:
    """When a live process started, in ticks since the boot. A pid alone may be another program's by now."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else int(fields[18])


def ask_to_stop(folder: Path) -> None:
    """The file holds the time, since a file server's clock is often less right than a login node's."""
    publish_text(folder / _STOP, f"{time.time()}\n")


def was_stopped_meanwhile(folder: Path) -> bool:
    """Whether a stop has come for that folder since this process started."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (_birth_of(os.getpid()) or 0) / os.sysconf("SC_CLK_TCK")
    try:
        return has_appeared(folder / _STOP) and float((folder / _STOP).read_text()) > time.time() - age
    except (OSError, ValueError):
        return False


class PipelineRecord(BaseModel):
    """The content of pipeline.json. Only the pipeline's own process writes it."""

    host: str = Field(default_factory=platform.node)
    pid: int = Field(default_factory=os.getpid)
    birth: int | None = Field(default_factory=lambda: _birth_of(os.getpid()))
    started: datetime = Field(default_factory=now)
    inference_dir: Path | None = None
    stage: Stage | None = None
    jobs: list[SubmittedJob] = []  # all that `stop` must cancel
    is_under_way: bool = False  # Slurm has taken its job, or it needs none
    outcome: Literal["complete", "failed", "stopped"] | None = None
    cause: str | None = None

    @property
    def is_here(self) -> bool:
        return self.host == platform.node()


class PipelineFolder:
    """The names of its files, and what they tell."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / RECORD
        self.stop_file = path / _STOP
        # The earlier tool's names
        self.log = path / "pipeline.log"
        self.pid_file = path / "pipeline.pid"
        self.job_id_file = path / "slurm_job_id"
        self.inference_dir_file = path / "inference_dir"
        self.job_logs = path / "inference_logs"

    def read(self) -> PipelineRecord | None:
        try:
            return PipelineRecord.model_validate_json(self.record_file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise RefusedError(f"{self.record_file} is not a pipeline's record; move it away") from None

    def write(self, record: PipelineRecord) -> None:
        with writing_to(self.path, "PIPELINE_LOG_DIR"):
            self.path.mkdir(parents=True, exist_ok=True)
            publish_text(self.record_file, record.model_dump_json(indent=2))

    def live_record(self) -> PipelineRecord | None:
        """On another host, the sign of life is that the pipeline keeps touching its record."""
        if not (record := self.read()):
            return None
        if record.is_here:
            return record if _birth_of(record.pid) == record.birth else None
        is_fresh = time.time() - self.record_file.stat().st_mtime < DEAD_SECONDS
        return record if is_fresh and not record.outcome else None

    def require_free(self) -> None:
        if (record := self.live_record()) and not (record.is_here and record.pid == os.getpid()):
            raise RefusedError(
                f"a pipeline is running in {self.path} (process {record.pid} on {record.host}); stop it, "
                "or choose another folder"
            )


def pipelines_in(folder: Path) -> list[PipelineFolder]:
    """The folder's own, or else those below it, as a suite and training's watcher lay them out."""
    if os.path.exists(folder / RECORD):  # noqa: PTH110 (never raises)
        return [PipelineFolder(folder)]
    records = [*folder.glob(f"*/{RECORD}"), *folder.glob(f"*/*/{RECORD}")]
    return [PipelineFolder(record.parent) for record in sorted(records)]
