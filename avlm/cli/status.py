from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from avlm.cli.score import FOLDER_VARIABLE
from avlm.console import printable
from avlm.runs.folder import holds_run
from avlm.workflow.folder import PipelineFolder, pipelines_in


def status(
    folder: Annotated[Path, typer.Argument(help="A run's, a sweep's or pipelines' folder.", envvar=FOLDER_VARIABLE)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how far a run, a sweep, a pipeline or a suite is, from any machine that sees its folder."""
    if not holds_run(folder) and (pipelines := pipelines_in(folder)):
        _show_pipelines(pipelines, as_json)
    else:
        _show_run(folder, as_json)


def _show_pipelines(folders: list[PipelineFolder], as_json: bool) -> None:
    from avlm.workflow.status import read_statuses

    found = read_statuses(folders)
    if as_json:
        typer.echo(found.model_dump_json(indent=2))
        return
    width = max(len(pipeline.name) for pipeline in found.pipelines)
    for pipeline in found.pipelines:
        facts = [pipeline.state + (f" in stage {pipeline.stage}" if pipeline.stage else "")]
        if run := pipeline.run:
            facts += [f"job {job.job_id} {job.state}" for job in run.slurm_jobs if pipeline.stage == "inference"]
            facts += [f"{run.answered:,} of {run.rows:,} rows answered"] if run.rows else []
            facts += [f"{run.failed:,} failed"] if run.failed else []
        cause = f": {' '.join(pipeline.cause.split())}" if pipeline.cause else ""
        typer.echo(printable(f"{pipeline.name:<{width}}  {', '.join(facts)}{cause}"))


def _show_run(folder: Path, as_json: bool) -> None:
    from avlm.launch.slurm.state import read_status_with_slurm

    run = read_status_with_slurm(folder)
    if as_json:
        typer.echo(run.model_dump_json(indent=2))
        return
    typer.echo(f"state    {run.state}, attempt {run.attempts}" if run.attempts > 1 else f"state    {run.state}")
    if run.cause:
        typer.echo(f"cause    {printable(run.cause)}")
    if earlier := run.earlier_run:
        typer.echo(
            f"earlier  the folder's files are not this job's, but an earlier run's: {earlier.state}, "
            f"{earlier.answered:,} of {earlier.rows:,} rows answered"
        )
    if run.rows is not None:
        typer.echo(f"rows     {run.rows:,}: {run.answered:,} answered, {run.failed:,} failed, {run.left:,} left")
    if run.rows_per_second:
        to_go = "" if run.seconds_to_go is None else f", {timedelta(seconds=round(run.seconds_to_go))} to go"
        typer.echo(f"rate     {run.rows_per_second:,.1f} rows a second{to_go}")
    width = max((len(cell.name) for cell in run.cells), default=0)
    for cell in run.cells:
        counts = f", {cell.answered:,} of {cell.rows:,} rows answered" if cell.rows else ""
        trouble = (f", {cell.failed:,} failed" if cell.failed else "") + (f": {cell.cause}" if cell.cause else "")
        typer.echo(printable(f"cell     {cell.name:<{width}}  {cell.state}{counts}{trouble}"))
    for job in run.slurm_jobs:
        facts = [
            job.state + (f" ({job.reason})" if job.reason else "") + (f" on {job.nodes}" if job.nodes else ""),
            job.time_left and f"time left {job.time_left}",
            job.exit_status is not None and f"exit status {job.exit_status}",
            job.log and f"log {job.log}",
        ]
        typer.echo(f"slurm    job {job.job_id} {', '.join(str(fact) for fact in facts if fact)}")
    for rank in run.ranks:
        ago = timedelta(seconds=round(rank.seconds_since_sign))
        typer.echo(f"rank {rank.rank:<3} {rank.state} on {rank.host}, {rank.rows:,} rows, last seen {ago} ago")
