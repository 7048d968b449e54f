"""avlm status"""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer


def status(
    folder: Annotated[Path, typer.Argument(help="A run folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how far a run is, from any machine that sees its folder."""
    from avlm.runs.status import read_status

    run = read_status(folder)
    if as_json:
        typer.echo(run.model_dump_json(indent=2))
        return
    typer.echo(f"state    {run.state}" + f", attempt {run.attempts}" * (run.attempts > 1))
    if run.rows is not None:
        typer.echo(f"rows     {run.rows:,}: {run.answered:,} answered, {run.failed:,} failed, {run.left:,} left")
    if run.rows_per_second:
        to_go = "" if run.seconds_to_go is None else f", {timedelta(seconds=round(run.seconds_to_go))} to go"
        typer.echo(f"rate     {run.rows_per_second:,.1f} rows a second{to_go}")
    for rank in run.ranks:
        ago = timedelta(seconds=round(rank.seconds_since_sign))
        typer.echo(f"rank {rank.rank:<3} {rank.state} on {rank.host}, {rank.rows:,} rows, last seen {ago} ago")
