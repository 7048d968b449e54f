"""What a run on this machine takes from a launch file: its variables and its number of ranks."""

from functools import partial

from avlm.config.environment import RankEnvironment
from avlm.config.launch import Launch
from avlm.config.spec import RunSpec
from avlm.console import say
from avlm.errors import RefusedError
from avlm.launch.child import call_in_child
from avlm.launch.local import ranks_here, run_here
from avlm.launch.slurm.environment import run_variables
from avlm.runs.job import JobSpec
from avlm.runs.summary import Summary


def run_with_file(job: JobSpec, launch: Launch) -> Summary:
    """In a child process, since libraries read the file's variables themselves."""
    if launch.mistaken_keys:
        job.common.refuse_new_run("\n".join(launch.mistaken_keys))
    if launch.dry_run:
        raise RefusedError(f"{launch.cite('dry_run')}, but `avlm run` has no dry run; use `avlm check`")
    say(f"note: {launch.file} gives its variables and ranks; its keys for Slurm and containers don't apply here")
    job = job.with_each(lambda run: run.model_copy(update={"warnings": [*launch.warnings, *run.warnings]}))
    return call_in_child(partial(_run, job, launch), run_variables(launch))


def _run(job: JobSpec, launch: Launch) -> Summary:
    if chosen := choose_ranks(job.common, launch):
        job = job.with_each(lambda run: run.with_value("ranks", *chosen))
    return run_here(job)


def choose_ranks(spec: RunSpec, launch: Launch) -> tuple[int, str] | None:
    """With their source. A flag beats a variable, which beats the run's config, which beats the file."""
    field = next((name for name in ("nproc_per_node", "gpus_per_node") if launch.is_set(name)), None)
    if not field or RankEnvironment.read().under_torchrun or spec.source("ranks").startswith("--"):
        return None
    ranks, source = getattr(launch, field), launch.sources[field]
    if source.startswith("$"):
        return (ranks, source) if ranks else None
    if spec.execution.ranks or not ranks:
        return None
    if spec.execution.device not in ("auto", "cuda"):  # its ranks have no GPU each
        return (ranks, source) if field == "nproc_per_node" else None
    if 0 < (gpus := min(launch.gpus_per_node, ranks_here(spec))) < ranks:  # the file also serves larger allocations
        say(f"note: {launch.cite(field)} is more than the GPUs here, so ranks is {gpus}")
        return gpus, "the GPUs here"
    return ranks, source
