import typer

from avlm.cli.options import may_take_launch, takes_job
from avlm.config.launch import Launch
from avlm.errors import StoppedError
from avlm.runs.job import JobSpec
from avlm.runs.summary import Summary


@may_take_launch
@takes_job
def run(job: JobSpec, launch: Launch | None) -> None:
    """Answer an eval file on this machine. Flags beat environment variables, which beat the YAML file."""
    raise typer.Exit(run_to_the_end(job, launch).exit_status)


def run_to_the_end(job: JobSpec, launch: Launch | None = None) -> Summary:
    try:
        from avlm.launch.from_file import run_with_file
        from avlm.launch.local import run_here

        return run_with_file(job, launch) if launch else run_here(job)
    except KeyboardInterrupt:
        raise StoppedError("interrupted. The rows so far are saved, and --resume goes on.") from None
