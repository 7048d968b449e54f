import shlex
from typing import Annotated

import typer

from avlm.cli.options import takes_launch, takes_spec
from avlm.config.launch import Launch
from avlm.config.spec import RunSpec
from avlm.console import collect_warnings, say


@takes_launch
@takes_spec
def submit(
    spec: RunSpec,
    launch: Launch,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job's end, and exit with its status.")] = False,
    score: Annotated[
        bool, typer.Option("--score", help="End the job with `avlm score` and `avlm report`, on its first node.")
    ] = False,
) -> None:
    """Answer an eval file in a Slurm batch job, which requeues itself until it is done."""
    from avlm.driver import display
    from avlm.launch.slurm import commands
    from avlm.launch.slurm import submit as slurm
    from avlm.launch.slurm.job import BatchJob
    from avlm.launch.torchrun import with_latest_pinned

    if not launch.dry_run:
        commands.require("sbatch")
    with collect_warnings() as warnings:  # not those about the inputs, which the job gives again
        if launch.mistaken_keys:
            spec.refuse_new_run("\n".join(launch.mistaken_keys))
        job = BatchJob(with_latest_pinned(spec), launch, score)
    job.spec = job.spec.model_copy(update={"warnings": [*launch.warnings, *spec.warnings, *warnings]})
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
    say(f"To watch it: avlm status {shlex.quote(str(spec.run_dir))}")
    if score:
        say(f"The scores will be in its log, and the report in {spec.run_dir}")
    if wait:
        raise typer.Exit(slurm.wait_for(job, submitted))
