"""Checks and submits a job, under several accounts if they race, and waits for its end."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from avlm.checks.cells import Refusals, open_job
from avlm.checks.preflight import Check
from avlm.config import environment
from avlm.console import say, warn
from avlm.errors import ExitStatus, RefusedError, RunError, StoppedError
from avlm.inference.common.models import find_family
from avlm.launch.child import call_in_child
from avlm.launch.slurm import commands
from avlm.launch.slurm.environment import inherited_environment
from avlm.launch.slurm.job import BatchJob
from avlm.launch.slurm.state import unfinished
from avlm.runs.files import publish_text, writing_to
from avlm.runs.job import JobSpec
from avlm.runs.status import SubmittedJob, read_submitted, write_submitted

EMPTY_POLLS = 6  # a file that a job wrote may take a while to be seen here
_FINDS_MODELS = ("HF_HOME", "HF_HUB_OFFLINE", "LOCAL_FILES_ONLY")


def check_inputs(job: BatchJob) -> None:
    """Refuses on the login node what the job would refuse only after its wait in the queue."""
    spec, nodes = job.spec, job.nodes
    leave_out: list[Check] = [] if nodes.runs_this_python else ["decoder"]
    with environment.extended({name: nodes.variables[name] for name in _FINDS_MODELS} | environment.own_runtime()):
        paths = [path for run in spec.runs for path in (run.weights.model_path, run.weights.adapter_path) if path]
        if not environment.local_files_only() and not all(Path(path).is_absolute() for path in paths):
            leave_out.append("model")  # the job may download it, which is not a login node's work
        try:  # the hub reads HF_HOME itself, and tempfile TMPDIR
            call_in_child(partial(_preflight, spec, nodes.runs_this_python, leave_out), {})
        except RefusedError as error:
            where = f" The job's is {nodes.variables['HF_HOME']}." if "HF_HOME" in str(error) else ""
            raise RefusedError(f"{error}{where}") from None


def _preflight(spec: JobSpec, in_this_python: bool, leave_out: list[Check]) -> None:
    refusals = Refusals(spec)
    with ExitStack() as resources:
        open_job(spec, refusals.guard, partial(find_family, in_this_python=in_this_python), resources, leave_out)
    refusals.refuse_if_any()


def submit(job: BatchJob) -> SubmittedJob:
    """Returns the one job that is left. A race is over only when one of its jobs has started."""
    run_dir = job.spec.folder
    earlier = unfinished(read_submitted(run_dir))
    after = [f"--dependency=afterany:{':'.join(other.job_id for other in earlier)}"] if earlier else []
    if earlier:
        say(f"the job will wait for {_ids(earlier)}, queued for the same run folder")
    job.write()

    def record(entrants: list[SubmittedJob]) -> None:
        with writing_to(run_dir, "base_output_dir"):
            write_submitted(run_dir, earlier + entrants)
        with writing_to(job.logs_dir, "LOGS_DIR"):
            rows = [("account", "job_id"), *((entrant.account or "", entrant.job_id) for entrant in entrants)]
            publish_text(job.logs_dir / "race_jobs.tsv", "".join(f"{account}\t{job_id}\n" for account, job_id in rows))

    entrants = _submit_all_or_none(job, after)
    record(entrants)
    if len(entrants) == 1:
        return entrants[0]
    winner = _race(job, entrants)
    record([winner])
    return winner


def _submit_all_or_none(job: BatchJob, options: list[str]) -> list[SubmittedJob]:
    entrants: list[SubmittedJob] = []
    try:
        for account in job.accounts:
            arguments = [*job.sbatch_options(account), *options, str(job.folder.script)]
            job_id = commands.sbatch(arguments, inherited_environment(job.launch))
            name, log, folder, resumes = (
                job.name(account),
                job.log(job_id),
                job.folder.path,
                job.spec.common.output.resume,
            )
            entrant = SubmittedJob(job_id=job_id, name=name, account=account, log=log, folder=folder, resumes=resumes)
            entrants.append(entrant)
    except BaseException:
        commands.cancel([entrant.job_id for entrant in entrants])
        raise
    return entrants


def _race(job: BatchJob, entrants: list[SubmittedJob]) -> SubmittedJob:
    """The jobs settle the race among themselves, so it doesn't depend on this process."""
    publish_text(job.folder.path / "rivals", "".join(f"{entrant.job_id}\n" for entrant in entrants))
    say("racing " + ", ".join(f"job {entrant.job_id} ({entrant.account})" for entrant in entrants))
    for _ in _polls_while_queued(job, entrants):
        if winner_id := job.folder.winner():
            break
    else:
        raise RunError(f"{_ids(entrants)} left the queue without starting; see {job.logs_dir}")
    losers = [entrant for entrant in entrants if entrant.job_id != winner_id]
    commands.cancel([loser.job_id for loser in losers])
    for loser in losers:
        loser.log.unlink(missing_ok=True)
    return next(entrant for entrant in entrants if entrant.job_id == winner_id)


def wait_for(job: BatchJob, submitted: SubmittedJob) -> int:
    """The job's exit status, after any requeues."""
    for is_queued in _polls_while_queued(job, [submitted]):
        if not is_queued and (status := job.folder.exit_status()) is not None:
            if cause := job.folder.cause():
                say(f"error: {cause}", style="red")
            say(f"job {submitted.job_id} ended with status {status}; its log is {submitted.log}")
            return status
    say(f"job {submitted.job_id} was cancelled in the queue, or killed; see {submitted.log}", style="red")
    return ExitStatus.CRASHED


def _polls_while_queued(job: BatchJob, watched: list[SubmittedJob]) -> Iterator[bool]:
    """Whether any of the jobs may still be in the queue, until none has been for a few polls."""
    empty_polls = 0
    while empty_polls < EMPTY_POLLS:
        try:
            empty_polls = 0 if _any_is_queued(watched) else empty_polls + 1
            yield empty_polls == 0
            time.sleep(job.launch.race_poll_interval)
        except KeyboardInterrupt:
            ids = " ".join(other.job_id for other in watched)
            raise StoppedError(f"no longer watching, and nothing was cancelled; `scancel {ids}` does that") from None


def _any_is_queued(jobs: list[SubmittedJob]) -> bool:
    try:
        return bool(unfinished(jobs))
    except commands.SlurmUnreachableError as error:
        warn(f"{error}; asking again")
        return True


def _ids(jobs: list[SubmittedJob]) -> str:
    return f"{'jobs' if len(jobs) > 1 else 'job'} {', '.join(job.job_id for job in jobs)}"
