import typer

from avlm.cli.options import takes_spec
from avlm.config.spec import RunSpec
from avlm.errors import ExitStatus, StoppedError
from avlm.runs.summary import Summary


@takes_spec
def run(spec: RunSpec) -> None:
    """Answer an eval file on this machine. Flags beat environment variables, which beat the YAML file."""
    if run_to_the_end(spec).failed:
        raise typer.Exit(ExitStatus.FAILED_ROWS)


def run_to_the_end(spec: RunSpec) -> Summary:
    try:
        from avlm.launch.local import run_here

        return run_here(spec)
    except KeyboardInterrupt:
        raise StoppedError("interrupted. The rows so far are saved, and --resume goes on.") from None
