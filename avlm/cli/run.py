"""avlm run"""

import typer

from avlm.cli.options import takes_settings
from avlm.config.settings import Settings
from avlm.errors import ExitStatus, StoppedError
from avlm.runs.summary import Summary


@takes_settings
def run(settings: Settings) -> None:
    """Answer an eval file on this machine. Flags beat environment variables, which beat the YAML file."""
    if run_to_the_end(settings).failed:
        raise typer.Exit(ExitStatus.FAILED_ROWS)


def run_to_the_end(settings: Settings) -> Summary:
    try:
        from avlm.launch.local import run_here

        return run_here(settings)
    except KeyboardInterrupt:
        raise StoppedError("interrupted. The rows so far are saved, and --resume goes on.") from None
