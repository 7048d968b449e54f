"""Runs a pipeline's stages in this process, which outlives any number of requeues of its job."""

import os
import signal
import threading
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from avlm.config.environment import extended
from avlm.console import PlainConsole, printable
from avlm.errors import FINISHED, RefusedError, RunError, StoppedError, describe
from avlm.evals.compare import compare_folders
from avlm.launch.slurm.job import BatchJob
from avlm.launch.slurm.state import ran_last, read_status_with_slurm
from avlm.launch.slurm.submit import check_inputs, enter_queue, settle_race
from avlm.launch.slurm.waiting import await_winner, name_jobs, wait_for
from avlm.runs.files import publish_text
from avlm.runs.nfs import has_appeared
from avlm.runs.status import SubmittedJob, read_attempts, read_status
from avlm.runs.sweep import SweepInfo
from avlm.workflow.folder import PipelineFolder, PipelineRecord, ask_to_stop, was_stopped_meanwhile
from avlm.workflow.plan import Pipeline, plan_pipeline
from avlm.workflow.settings import Stage

_LISTEN_SECONDS = 1


def log(message: str) -> None:
    PlainConsole().print(printable(f"[{datetime.now():%Y-%m-%d %H:%M:%S}] {message}"))


class PipelineRun:
    """The pipeline of one folder, from its plan to its recorded end."""

    def __init__(self, folder: PipelineFolder) -> None:
        self._folder, self._record = folder, PipelineRecord()
        self._not_now = threading.Lock()  # held while a stop would lose track of a job
        self._ended = threading.Event()
        self._last_progress = ""

    def run(self) -> bool:
        """Tells whether every stage was done. Failed rows are only counted."""
        folder = self._folder
        folder.require_free()
        for stale in (folder.job_id_file, folder.inference_dir_file):
            stale.unlink(missing_ok=True)
        if not was_stopped_meanwhile(folder.path):
            folder.stop_file.unlink(missing_ok=True)
        # A job that an earlier pipeline of this folder left in the queue can still be stopped from here.
        self._note(jobs=earlier.jobs if (earlier := folder.read()) else [])
        if any(map(was_stopped_meanwhile, folder.path.parents[:2])):  # too early to find that record
            ask_to_stop(folder.path)
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            try:
                self._run_stages(plan_pipeline(folder.path))
            finally:
                with self._not_now:
                    self._ended.set()
        except BaseException as error:
            self._end_early(error)
            if not isinstance(error, RunError | KeyboardInterrupt):
                raise
            return False
        self._note(stage=None, outcome="complete")
        log("Pipeline complete")
        return True

    def _note(self, **changes: object) -> None:
        self._record = self._record.model_copy(update=changes)
        self._folder.write(self._record)

    def _listen(self) -> None:
        """A stop comes by file. A signal wouldn't cross hosts, and the watcher's pipelines share its process group."""
        while not self._ended.wait(_LISTEN_SECONDS):
            with suppress(OSError):
                os.utime(self._folder.record_file)
            with self._not_now:
                if has_appeared(self._folder.stop_file) and not self._ended.is_set():
                    self._ended.set()
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _end_early(self, error: BaseException) -> None:
        if has_appeared(self._folder.stop_file):
            outcome, cause = "stopped", "it was asked to stop"
        elif isinstance(error, KeyboardInterrupt):
            outcome, cause = "stopped", "it was interrupted"
            if self._record.stage == "inference" and self._record.jobs:
                cause += ", and nothing was cancelled. `stop` does that, and a rerun with RESUME=1 follows the job"
        else:
            outcome, cause = "failed", str(error) if isinstance(error, RunError) else describe(error)
        log(f"Pipeline {outcome}{f' in stage {self._record.stage}' if self._record.stage else ''}: {cause}")
        self._note(outcome=outcome, cause=cause)

    def _run_stages(self, pipeline: Pipeline) -> None:
        if pipeline.settings.dry_run:
            log(f"DRY_RUN: would run {', '.join(pipeline.settings.stages)} on {pipeline.inference_dir}")
            return
        self._note(inference_dir=pipeline.inference_dir)
        if job := pipeline.job:
            self._begin("inference")
            with extended(job.launch.exported):
                self._answer(job, pipeline)
            run = read_status(pipeline.inference_dir)
            log(f"{run.answered:,} of {run.rows or 0:,} rows were answered, and {run.failed:,} failed")
        self._note(is_under_way=True)
        publish_text(self._folder.inference_dir_file, f"{pipeline.inference_dir}\n")
        self._score(pipeline)

    def _begin(self, stage: Stage) -> None:
        self._require_not_stopped()
        log(f"Stage {stage}")
        self._note(stage=stage)

    def _require_not_stopped(self) -> None:
        if has_appeared(self._folder.stop_file):
            raise StoppedError

    def _answer(self, job: BatchJob, pipeline: Pipeline) -> None:
        has_work, seconds = pipeline.has_work, pipeline.settings.pipeline_poll_seconds
        if queued := pipeline.queued:
            self._note(jobs=[*self._record.jobs, *queued], is_under_way=True)
            log(f"Following {name_jobs(queued)}, which an earlier command submitted for this run")
            last = [entrant for entrant in queued if entrant.folder == queued[-1].folder]  # it waits for the others
            self._follow(job, await_winner(last, job.launch.race_poll_interval), seconds)
            has_work = check_inputs(job)
        if not has_work:
            log("Nothing is left to answer, so no job is needed")
            return
        with self._not_now:
            self._require_not_stopped()
            entrants = enter_queue(job)
            self._note(jobs=[*self._record.jobs, *entrants], is_under_way=True)
        submitted = settle_race(job, entrants)
        log(f"Submitted batch job {submitted.job_id}")
        self._follow(job, submitted, seconds)

    def _follow(self, job: BatchJob, submitted: SubmittedJob, seconds: float) -> None:
        run_dir = job.spec.folder
        publish_text(self._folder.job_id_file, f"{submitted.job_id}\n")
        status, ending = wait_for(submitted, seconds, lambda: self._show_progress(run_dir))
        if status not in FINISHED:
            raise RunError(ending)
        log(ending)
        if not ran_last(submitted, read_attempts(run_dir)):
            raise RunError(f"another run has used {run_dir} since, so its answers may not be this job's")

    def _show_progress(self, run_dir: Path) -> None:
        with suppress(RunError, OSError):  # only the job's end decides anything
            run = read_status_with_slurm(run_dir)
            jobs = "".join(f"job {job.job_id} is {job.state}; " for job in run.slurm_jobs)
            rows = f", {run.answered + run.failed:,} of {run.rows:,} rows" if run.rows else ""
            if (progress := f"{jobs}the run is {run.state}{rows}") != self._last_progress:
                self._last_progress = progress
                log(progress)

    def _score(self, pipeline: Pipeline) -> None:
        """The first failure ends a run's stages. In a sweep it may be one cell's, so the others go on."""
        is_sweep, failures = SweepInfo.find(pipeline.inference_dir), []
        for stage, work in pipeline.scoring.items():
            self._begin(stage)
            try:
                work()
            except RunError as error:
                if not is_sweep or isinstance(error, StoppedError):
                    raise
                failures.append(f"{stage}: {error}")
        if is_sweep and {"mcq", "judge"}.intersection(pipeline.scoring):
            log(f"The cells are compared in {compare_folders([pipeline.inference_dir])}")
        if failures:
            raise RefusedError("\n".join(failures))
