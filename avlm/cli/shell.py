import shlex

import typer

from avlm.cli.options import takes_launch
from avlm.config.launch import Launch
from avlm.errors import RefusedError


@takes_launch
def shell(launch: Launch) -> None:
    """Open a shell on one Slurm node, in the container and environment that a batch job would have."""
    from avlm.launch.slurm import commands
    from avlm.launch.slurm.shell import Shell

    if launch.mistaken_keys:
        raise RefusedError("\n".join(launch.mistaken_keys))
    if launch.dry_run:
        typer.echo(shlex.join(Shell(launch).command()))
        return
    commands.require("srun")
    raise typer.Exit(Shell(launch).open())
