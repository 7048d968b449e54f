"""Checks and submits a job, under several accounts if they race."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from avlm.checks.cells import Refusals, open_job
from avlm.checks.preflight import Check, is_answered
from avlm.config import environment
from avlm.config.launch import Launch
from avlm.console import collect_warnings, say, warn
from avlm.driver import display
from avlm.errors import RefusedError
from avlm.inference.common.models import find_family
from avlm.launch.cells import with_latest_pinned
from avlm.launch.child import call_in_child
from avlm.launch.slurm import commands
from avlm.launch.slurm.environment import inherited_environment, without_judges_key
from avlm.launch.slurm.job import BatchJob
from avlm.launch.slurm.waiting import await_winner, name_jobs, still_queued
from avlm.runs.files import publish_text, writing_to
from avlm.runs.job import JobSpec
from avlm.runs.status import SubmittedJob, read_submitted, write_submitted
from avlm.runs.sweep import SweepInfo

_FINDS_MODELS = ("HF_HOME", "HF_HUB_OFFLINE", "LOCAL_FILES_ONLY")
_NO_ACCOUNT = "-"  # readers split the lines of race_jobs.tsv at white space


def plan_job(spec: JobSpec, launch: Launch, score: bool = False) -> BatchJob:
    """Shows the job's settings, and changes nothing. `check_inputs` comes next."""
    if not launch.dry_run:
        commands.require("sbatch")
    with collect_warnings() as warnings:  # not those about the inputs, which the job gives again
        if launch.mistaken_keys:
            spec.common.refuse_new_run("\n".join(launch.mistaken_keys))
        job = BatchJob(spec.with_each(with_latest_pinned).model_copy(update={"was_checked": True}), launch, score)
    job.spec = job.spec.with_each(
        lambda run: run.model_copy(update={"warnings": [*launch.warnings, *run.warnings, *warnings]})
    )
    job.script()  # refuses what can't be asked of Slurm
    display.show_settings(job.spec)
    display.show_details({"launch file": launch.file or "none"})
    for field, source in launch.sources.items():
        if source.startswith("$"):
            say(launch.cite(field), style="bold yellow")
    display.show_details({"ranks": f"{launch.num_nodes} x {job.ranks_per_node}", "logs": job.logs_dir})
    return job


def check_inputs(job: BatchJob, is_folder_settled: bool = True) -> bool:
    """Refuses on the login node what the job would refuse only after its wait. Tells whether it may have any work."""
    spec, nodes = job.spec, job.nodes
    leave_out: list[Check] = [] if nodes.runs_this_python else ["decoder"]
    if not is_folder_settled:  # the run that it holds now is not the one that will be resumed
        leave_out.append("resume")
    with environment.extended({name: nodes.variables[name] for name in _FINDS_MODELS} | environment.own_runtime()):
        paths = [path for run in spec.runs for path in (run.weights.model_path, run.weights.adapter_path) if path]
        if not environment.local_files_only() and not all(Path(path).is_absolute() for path in paths):
            leave_out.append("model")  # the job may download it, which is not a login node's work
        try:  # the hub reads HF_HOME itself, and tempfile TMPDIR
            return call_in_child(partial(_preflight, spec, nodes.runs_this_python, leave_out), {})
        except RefusedError as error:
            where = f" The job's is {nodes.variables['HF_HOME']}." if "HF_HOME" in str(error) else ""
            raise RefusedError(f"{error}{where}") from None


def _preflight(spec: JobSpec, in_this_python: bool, leave_out: list[Check]) -> bool:
    refusals, find = Refusals(spec), partial(find_family, in_this_python=in_this_python)
    with ExitStack() as resources:
        opened = open_job(spec, refusals.guard, find, resources, leave_out)
        refusals.refuse_if_any()
        if "resume" in leave_out or not all(is_answered(inputs, spec.sweep) for inputs in opened.values()):
            return True
    earlier = SweepInfo.find(spec.folder)
    return bool(spec.sweep) and not (earlier and [cell.name for cell in earlier.cells] == spec.cell_names)


def enter_queue(job: BatchJob) -> list[SubmittedJob]:
    """Returns a job for each account. `settle_race` comes next."""
    earlier = still_queued(read_submitted(job.spec.folder), job.launch.race_poll_interval)
    after = [f"--dependency=afterany:{':'.join(other.job_id for other in earlier)}"] if earlier else []
    if earlier:
        say(f"the job will wait for {name_jobs(earlier)}, queued for the same run folder")
    job.write()
    entrants: list[SubmittedJob] = []
    try:
        for account in job.accounts:
            entrants.append(_submit(job, account, after))
        _record(job, earlier, entrants)
        if len(entrants) > 1:  # they settle the race among themselves, so it doesn't depend on this process
            publish_text(job.folder.path / "rivals", "".join(f"{entrant.job_id}\n" for entrant in entrants))
            say("racing " + ", ".join(f"job {entrant.job_id} ({entrant.account})" for entrant in entrants))
    except BaseException:
        commands.cancel([entrant.job_id for entrant in entrants])
        raise
    return entrants


def _submit(job: BatchJob, account: str | None, options: list[str]) -> SubmittedJob:
    arguments = [*job.sbatch_options(account), *options, str(job.folder.script)]
    job_id = commands.sbatch(arguments, without_judges_key(inherited_environment(job.launch)))
    return SubmittedJob(
        job_id=job_id,
        name=job.name(account),
        account=account,
        log=job.log(job_id),
        folder=job.folder.path,
        resumes=job.spec.common.output.resume,
    )


def _record(job: BatchJob, others: list[SubmittedJob], entrants: list[SubmittedJob]) -> None:
    with writing_to(job.spec.folder, "base_output_dir"):
        write_submitted(job.spec.folder, sorted([*others, *entrants], key=lambda listed: listed.submitted))
    with writing_to(job.logs_dir, "LOGS_DIR"):
        rows = [("account", "job_id"), *((entrant.account or _NO_ACCOUNT, entrant.job_id) for entrant in entrants)]
        publish_text(job.logs_dir / "race_jobs.tsv", "".join(f"{account}\t{job_id}\n" for account, job_id in rows))


def settle_race(job: BatchJob, entrants: list[SubmittedJob]) -> SubmittedJob:
    """Returns the one job that is left."""
    winner = await_winner(entrants, job.launch.race_poll_interval)
    if not (losers := [entrant for entrant in entrants if entrant != winner]):
        return winner
    try:
        commands.cancel([loser.job_id for loser in losers])
    except commands.SlurmUnreachableError as error:
        warn(f"{error}; a job that has lost ends as soon as it starts")
    for loser in losers:
        loser.log.unlink(missing_ok=True)
    _record(job, [other for other in read_submitted(job.spec.folder) if other.folder != job.folder.path], [winner])
    return winner
