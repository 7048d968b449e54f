"""The flags of the commands that talk to Slurm."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from avlm.cli.options import with_parameters
from avlm.config import environment
from avlm.config.launch_file import resolve_launch
from avlm.console import collect_warnings


def _flags(
    *,
    backend: Annotated[
        str | None,
        typer.Option(
            help="Whose launch_local.yaml to read: automodel (the default) or megatron-bridge.", metavar="NAME"
        ),
    ] = None,
    cluster_params: Annotated[
        str | None, typer.Option(help="A launch file to read instead. CLUSTER_PARAMS stands for it.", metavar="FILE")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would run, and change nothing. DRY_RUN=1 stands for it.")
    ] = False,
) -> None:
    """Only the signature counts."""


def takes_launch(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command those flags and `launch`. It goes above `takes_spec`, as the file may name the config."""

    @functools.wraps(command)
    def with_flags(backend: str | None, cluster_params: str | None, dry_run: bool, **arguments: Any) -> None:
        with collect_warnings() as warnings:
            launch = resolve_launch(backend, cluster_params)
        launch = launch.model_copy(update={"dry_run": dry_run or launch.dry_run, "warnings": warnings})
        with environment.extended(launch.exported):
            command(launch=launch, **arguments)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "launch"]
    return with_parameters(with_flags, [*own, *inspect.signature(_flags).parameters.values()])
