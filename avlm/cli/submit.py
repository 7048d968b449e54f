import shlex
from typing import Annotated

import typer

from avlm.cli.options import takes_job, takes_launch
from avlm.config.launch import Launch
from avlm.console import collect_warnings, say
from avlm.runs.job import JobSpec


@takes_launch
@takes_job
def submit(
    spec: JobSpec,
    launch: Launch,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job's end, and exit with its status.")] = False,
    score: Annotated[
        bool, typer.Option("--score", help="End the job with `avlm score`, and `avlm report` or a sweep's `compare`.")
    ] = False,
) -> None:
    """Answer an eval file in a Slurm batch job, which requeues itself until it is done."""
    from avlm.driver import display
    from avlm.launch.cells import with_latest_pinned
    from avlm.launch.slurm import commands
    from avlm.launch.slurm import submit as slurm
    from avlm.launch.slurm.job import BatchJob

    if not launch.dry_run:
        commands.require("sbatch")
    with collect_warnings() as warnings:  # not those about the inputs, which the job gives again
        if launch.mistaken_keys:
            spec.common.refuse_new_run("\n".join(launch.mistaken_keys))
        job = BatchJob(spec.with_each(with_latest_pinned).model_copy(update={"was_checked": True}), launch, score)
    job.spec = job.spec.with_each(
        lambda run: run.model_copy(update={"warnings": [*launch.warnings, *run.warnings, *warnings]})
    )
    script = job.script()
    display.show_settings(job.spec)
    slurm.check_inputs(job)
    display.show_details({"launch file": launch.file or "none"})
    for field, source in launch.sources.items():
        if source.startswith("$"):
            say(launch.cite(field), style="bold yellow")
    display.show_details({"ranks": f"{launch.num_nodes} x {job.ranks_per_node}", "logs": job.logs_dir})
    if launch.dry_run:
        typer.echo(script, nl=False)
        return
    submitted = slurm.submit(job)
    typer.echo(f"Submitted batch job {submitted.job_id}")
    say(f"To watch it: avlm status {shlex.quote(str(spec.folder))}")
    if score:
        say(f"The scores will be in its log, and the report in {spec.folder}")
    if wait:
        raise typer.Exit(slurm.wait_for(job, submitted))
