import typer

from avlm.cli.options import takes_job
from avlm.errors import StoppedError
from avlm.runs.job import JobSpec
from avlm.runs.summary import Summary


@takes_job
def run(job: JobSpec) -> None:
    """Answer an eval file on this machine. Flags beat environment variables, which beat the YAML file."""
    raise typer.Exit(run_to_the_end(job).exit_status)


def run_to_the_end(job: JobSpec) -> Summary:
    try:
        from avlm.launch.local import run_here

        return run_here(job)
    except KeyboardInterrupt:
        raise StoppedError("interrupted. The rows so far are saved, and --resume goes on.") from None
