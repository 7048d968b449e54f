"""A pipeline before it starts. Planning changes nothing on disk, and refuses all that can be told on a login node."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from avlm.config.environment import extended, under_base, variables
from avlm.config.launch import Launch
from avlm.config.launch_file import launch_file_of, resolve_launch
from avlm.config.resolve import resolve_run_dir
from avlm.console import say
from avlm.errors import RefusedError
from avlm.launch.cells import resolve_job
from avlm.launch.slurm.job import BatchJob, new_logs_dir
from avlm.launch.slurm.submit import check_inputs, plan_job
from avlm.launch.slurm.waiting import still_queued
from avlm.runs.files import require_writable
from avlm.runs.status import SubmittedJob, read_submitted
from avlm.workflow.folder import PipelineFolder
from avlm.workflow.same_run import require_as_described, require_as_queued
from avlm.workflow.scoring import prepare_scoring, require_scorable_rows
from avlm.workflow.settings import PipelineSettings, Stage, find_given, is_explicit, read_settings


@dataclass(frozen=True)
class Pipeline:
    """The stages, ready to run."""

    settings: PipelineSettings
    folder: PipelineFolder
    inference_dir: Path
    job: BatchJob | None  # without the stage inference, None
    queued: list[SubmittedJob]  # earlier jobs of the run that it resumes
    has_work: bool  # false if the job would only resume a run that has finished
    scoring: dict[Stage, Callable[[], None]]


def plan_pipeline(log_dir: Path | None = None) -> Pipeline:
    launch = _find_launch(read_settings())
    with extended(launch.exported if launch else {}):  # any variable may be set there
        settings = read_settings()
        spec = resolve_job(None, []) if "inference" in settings.stages else None
        inference_dir = _inference_dir(settings, spec.folder if spec else None)
        named = log_dir or settings.pipeline_log_dir
        folder = PipelineFolder(under_base(named) if named else new_logs_dir(inference_dir.name))
        require_writable(folder.path, "PIPELINE_LOG_DIR")
        folder.require_free()
        scoring = prepare_scoring(settings, inference_dir)
        if not (spec and launch):
            return Pipeline(settings, folder, inference_dir, None, [], False, scoring)
        job = plan_job(spec, _with_logs_in(folder, launch))
        earlier = read_submitted(spec.folder) if spec.common.output.resume else []
        if queued := still_queued(earlier, launch.race_poll_interval):
            require_as_queued(job.spec, queued[-1])
        has_work = check_inputs(job, is_folder_settled=not queued)
        if "mcq" in scoring:
            require_scorable_rows(spec)
        return Pipeline(settings, folder, inference_dir, job, queued, has_work, scoring)


def _find_launch(settings: PipelineSettings) -> Launch | None:
    """Scoring alone reads it only if it is named, to find the same run folder as inference would."""
    is_named = (settings.inference_backend or variables.get("CLUSTER_PARAMS")) and launch_file_of()
    if "inference" not in settings.stages and (_given_dir(settings) or not is_named):
        return None
    if "inference" in settings.stages and not settings.inference_backend:
        raise RefusedError("the stage inference needs INFERENCE_BACKEND: automodel or megatron_bridge")
    if (launch := resolve_launch()).dry_run:  # as a key of the file, it must hold for the other stages too
        return launch.model_copy(update={"exported": launch.exported | {"DRY_RUN": "1"}})
    return launch


def _given_dir(settings: PipelineSettings) -> Path | None:
    counts = is_explicit("INFERENCE_DIR") or not variables.get("INFERENCE_CONFIG")
    return find_given(settings.inference_dir) if settings.inference_dir and counts else None


def _inference_dir(settings: PipelineSettings, jobs_folder: Path | None) -> Path:
    given = _given_dir(settings)
    if given and jobs_folder and given.resolve() != jobs_folder.resolve():
        raise RefusedError(
            f"INFERENCE_DIR is {given}, but inference would write to {jobs_folder}. Unset it, or choose the folder "
            "with BASE_OUTPUT_DIR and INFERENCE_NAME"
        )
    if jobs_folder:
        return jobs_folder
    if not (given or variables.get("INFERENCE_CONFIG") or variables.get("INFERENCE_NAME")):
        raise RefusedError("there is no run to score; set INFERENCE_DIR, or the INFERENCE_CONFIG that made it")
    if given and is_explicit("INFERENCE_NAME") and variables["INFERENCE_NAME"] != given.name:
        say(f"note: INFERENCE_DIR beats INFERENCE_NAME, so {given} is scored")  # a suite's run has a name in any case
    require_as_described(folder := given or resolve_run_dir())
    return folder


def _with_logs_in(folder: PipelineFolder, launch: Launch) -> Launch:
    if launch.logs_dir:
        say(f"note: {launch.cite('logs_dir')} is not used, as a pipeline keeps its job's logs beside its own")
    sources = launch.sources | {"logs_dir": "the pipeline"}
    return launch.model_copy(update={"logs_dir": folder.job_logs, "sources": sources})
