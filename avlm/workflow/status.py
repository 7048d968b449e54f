"""How far some pipelines are, read from their folders."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from avlm.checkpoints.steps import in_training_order
from avlm.errors import RunError
from avlm.launch.slurm.state import read_status_with_slurm
from avlm.runs.status import RunStatus
from avlm.workflow.folder import PipelineFolder


class PipelineStatus(BaseModel):
    """One pipeline, and the run that it answers or scores."""

    name: str
    folder: Path
    state: str  # running, complete, failed, stopped or dead
    stage: str | None
    cause: str | None
    started: datetime
    inference_dir: Path | None
    run: RunStatus | None = None


class Statuses(BaseModel):
    """What `avlm status` prints of a pipeline's or a suite's folder."""

    pipelines: list[PipelineStatus]


def read_statuses(folders: list[PipelineFolder]) -> Statuses:
    """A pipeline that has ended gives way to a later one of the same run."""
    found = sorted(filter(None, map(_status_of, folders)), key=lambda status: status.started)
    latest = {status.inference_dir or status.folder: status for status in found}.values()
    shown = {status.folder: status for status in found if status in latest or status.state == "running"}
    for status in shown.values():
        with suppress(RunError):  # the earlier tool's folders have no record
            status.run = read_status_with_slurm(status.inference_dir) if status.inference_dir else None
    return Statuses(pipelines=[shown[folder] for folder in in_training_order(shown)])


def _status_of(folder: PipelineFolder) -> PipelineStatus | None:
    is_alive = folder.live_record()  # asked first, or one that ends just now would seem dead
    if not (record := folder.read()):
        return None
    return PipelineStatus(
        name=(record.inference_dir or folder.path).name,
        folder=folder.path,
        state=record.outcome or ("running" if is_alive else "dead"),
        **record.model_dump(include={"stage", "cause", "started", "inference_dir"}),
    )
