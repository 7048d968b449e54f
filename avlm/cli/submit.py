import shlex
from typing import Annotated

import typer

from avlm.cli.options import takes_job, takes_launch
from avlm.config.launch import Launch
from avlm.console import say
from avlm.errors import FINISHED, StoppedError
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
    from avlm.launch.slurm.submit import check_inputs, enter_queue, plan_job, settle_race
    from avlm.launch.slurm.waiting import wait_for

    job = plan_job(spec, launch, score)
    check_inputs(job)
    if launch.dry_run:
        typer.echo(job.script(), nl=False)
        return
    entrants = enter_queue(job)
    try:
        submitted = settle_race(job, entrants)
        typer.echo(f"Submitted batch job {submitted.job_id}")
        say(f"To watch it: avlm status {shlex.quote(str(spec.folder))}")
        if score:
            say(f"The scores will be in its log, and the report in {spec.folder}")
        if wait:
            status, ending = wait_for(submitted, launch.race_poll_interval)
            is_finished = status in FINISHED
            say(ending if is_finished else f"error: {ending}", style=None if is_finished else "red")
            raise typer.Exit(status)
    except KeyboardInterrupt:
        ids = " ".join(entrant.job_id for entrant in entrants)
        raise StoppedError(f"no longer watching, and nothing was cancelled; `scancel {ids}` does that") from None
