"""Starts and stops pipelines from outside."""

import math
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from avlm.config.environment import variables
from avlm.console import say, warn
from avlm.errors import RunError
from avlm.launch.slurm import commands
from avlm.launch.slurm.waiting import name_jobs, still_queued
from avlm.processes import own_command
from avlm.runs.files import publish_text, writing_to
from avlm.runs.folder import holds_run
from avlm.runs.heartbeat import comes_within
from avlm.runs.status import SubmittedJob, read_submitted
from avlm.workflow.folder import PipelineFolder, ask_to_stop, pipelines_in

END_SECONDS = 60  # for a pipeline's process, and then for its jobs
_SLURM_POLL_SECONDS = 1


def detach(folder: PipelineFolder) -> int:
    """Returns the pid once Slurm has taken the job, so that a refusal by sbatch isn't left in a log."""
    command = own_command("pipeline", "--run", str(folder.path))
    with writing_to(folder.path, "PIPELINE_LOG_DIR"):
        folder.path.mkdir(parents=True, exist_ok=True)
        with folder.log.open("ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            child = subprocess.Popen(command, env=variables, start_new_session=True, **streams)
        publish_text(folder.pid_file, f"{child.pid}\n")

    def is_under_way() -> bool:
        return bool((record := folder.read()) and record.pid == child.pid and record.is_under_way)

    try:
        comes_within(math.inf, lambda: child.poll() is not None or is_under_way())
    except KeyboardInterrupt:
        child.terminate()
        child.wait()
        stop(folder.path)
        raise
    if not is_under_way():
        record = folder.read()
        cause = record.cause if record and record.pid == child.pid else None
        raise RunError(f"{cause or 'the pipeline ended at once'}; its log is {folder.log}")
    return child.pid


def stop(path: Path) -> None:
    """Returns when the processes and jobs there are gone. A pipeline ends first, so that it submits nothing more."""
    if not holds_run(path):
        with suppress(OSError):  # for a pipeline or suite that is starting just now, and can't be found yet
            ask_to_stop(path)
    folders, own_jobs = pipelines_in(path), read_submitted(path)
    if not folders and not own_jobs:
        warn(f"nothing was stopped, as {path} has no pipeline or job of avlm")
        return
    running = [folder for folder in folders if folder.live_record()]
    for folder in running:
        with writing_to(folder.path):
            ask_to_stop(folder.path)
    comes_within(END_SECONDS, lambda: not any(folder.live_record() for folder in running))
    for folder in running:
        if not (record := folder.live_record()):
            say(f"stopped the pipeline in {folder.path}")
        elif record.is_here:
            with suppress(ProcessLookupError):
                os.kill(record.pid, signal.SIGKILL)
            say(f"killed the pipeline in {folder.path}, which didn't answer")
        else:
            warn(f"the pipeline in {folder.path} didn't answer; look for process {record.pid} on {record.host}")
    their_jobs = [job for folder in folders if (record := folder.read()) for job in record.jobs]
    jobs = {job.job_id: job for job in (*own_jobs, *their_jobs)}
    if queued := still_queued(list(jobs.values()), _SLURM_POLL_SECONDS):
        _cancel(queued)
    elif not running:
        say("nothing was running")


def _cancel(jobs: list[SubmittedJob]) -> None:
    """Again and again, since a job may be requeueing itself just then."""
    for _ in range(END_SECONDS // _SLURM_POLL_SECONDS):
        try:
            commands.cancel([job.job_id for job in jobs])
        except commands.SlurmUnreachableError as error:
            warn(str(error))
        time.sleep(_SLURM_POLL_SECONDS)
        if not (left := still_queued(jobs, _SLURM_POLL_SECONDS)):
            say(f"cancelled {name_jobs(jobs)}")
            return
    raise RunError(f"Slurm still lists {name_jobs(left)} after {END_SECONDS} s; see `squeue`, and stop again")
