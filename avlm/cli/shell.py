import shlex

import typer

from avlm.cli.options import takes_launch
from avlm.config.launch import Launch
from avlm.console import say
from avlm.errors import RefusedError


@takes_launch
def shell(launch: Launch) -> None:
    """Open a shell on one Slurm node, in the container and environment that a batch job would have."""
    from avlm.launch.slurm import commands
    from avlm.launch.slurm.shell import Shell

    if launch.mistaken_keys:
        raise RefusedError("\n".join(launch.mistaken_keys))
    if not launch.dry_run:
        commands.require("srun")
    planned = Shell(launch)
    say(planned.describe())
    if launch.dry_run:
        typer.echo(shlex.join(planned.command()))
        return
    raise typer.Exit(planned.open())
