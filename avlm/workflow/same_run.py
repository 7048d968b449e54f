"""Refuses variables that describe another run than the one that a pipeline would score or follow."""

from contextlib import suppress
from pathlib import Path

from avlm.checkpoints.locate import pin_latest
from avlm.checkpoints.steps import step_folder
from avlm.config.environment import variables
from avlm.config.part import spell_value
from avlm.config.resolve import locate
from avlm.config.spec import changed_settings
from avlm.errors import RefusedError
from avlm.launch.slurm.job_folder import JobFolder
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.job import JobSpec
from avlm.runs.status import SubmittedJob
from avlm.runs.sweep import SweepInfo
from avlm.workflow.settings import is_explicit

_INPUTS = ("model_path", "adapter_path", "data_path", "max_inference_samples", "max_inference_samples_seed")


def require_as_described(folder: Path) -> None:
    """Or the scores of whatever run has that name would pass for those of the checkpoint that the variables name."""
    sweep = SweepInfo.find(folder)
    folders = [folder / cell.name for cell in sweep.cells] if sweep else [folder]
    runs = [RunInfo.read(run).settings for run in folders if (run / RUN_INFO).exists()]
    for key in _INPUTS if runs else ():
        if not is_explicit(key.upper()) or (given := variables[key.upper()].strip()).lower() == "null":
            continue
        if _meaning(key, given) not in {_meaning(key, run.get(key)) for run in runs}:
            raise RefusedError(
                f"{key.upper()} is {given}, but the run in {folder} had {spell_value(runs[0].get(key))}. "
                "Unset it, or add inference to STAGES"
            )


def require_as_queued(spec: JobSpec, queued: SubmittedJob) -> None:
    """The resume itself would tell only when that job has ended."""
    with suppress(OSError, ValueError):  # as for a job that another release submitted
        frozen = JobSpec.model_validate_json(JobFolder(queued.folder).settings.read_bytes())
        if frozen.sweep or spec.sweep:  # a resume may change the cells
            return
        before, after = frozen.common.by_key(), spec.common.by_key()
        others = [key for key in _INPUTS if _meaning(key, before[key]) != _meaning(key, after[key])]
        changes = [
            *(f"{key} was {before[key]} and is {after[key]}" for key in others),
            *changed_settings(before, after),
        ]
        if changes:
            raise RefusedError(
                f"can't resume the run of job {queued.job_id}, which is still in the queue: "
                f"{'; '.join(dict.fromkeys(changes))}. Undo that, or stop it first"
            )


def _meaning(key: str, value: object) -> str | None:
    """The same for all spellings of one checkpoint, file or number."""
    text = spell_value(value)
    if text.lower() in ("none", "all"):
        return None
    if key.endswith("_path"):
        return str(step_folder(pin_latest(str(locate(text)), key)).resolve())
    return None if text.startswith("-") or (key, text) == ("max_inference_samples", "0") else text
