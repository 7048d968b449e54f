"""The commands behind the earlier tool's pipeline, suite and wrapper scripts. Its variables are their settings."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from avlm.config.environment import base_folder, replaced
from avlm.errors import ExitStatus, RunError, by_cause
from avlm.workflow import control
from avlm.workflow.folder import PipelineFolder, was_stopped_meanwhile
from avlm.workflow.settings import find_given


@contextmanager
def _any_failure_is_status_1() -> Iterator[None]:
    """As in the earlier tool, whose scripts keep 2 for a wrong argument."""
    try:
        yield
    except KeyboardInterrupt:
        raise RunError("interrupted") from None
    except RunError as error:
        raise RunError(str(error)) from None
    except OSError as error:
        raise RunError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None


@_any_failure_is_status_1()
def pipeline(
    run: Annotated[
        Path | None, typer.Option(help="Stay in the foreground, with the pipeline's files there.", metavar="DIR")
    ] = None,
) -> None:
    """Answer an eval file on Slurm, then score and judge it, in a detached process. STAGES chooses the stages."""
    from avlm.workflow.pipeline import PipelineRun
    from avlm.workflow.plan import plan_pipeline

    if run:
        raise typer.Exit(ExitStatus.DONE if PipelineRun(PipelineFolder(base_folder() / run)).run() else 1)
    planned = plan_pipeline()
    if planned.settings.dry_run:
        typer.echo(f"Would run {', '.join(planned.settings.stages)} on {planned.inference_dir}")
    else:
        _start(planned.folder)


def _start(folder: PipelineFolder) -> None:
    pid = control.detach(folder)
    typer.echo(f"Started pipeline\n  pid:  {pid}\n  log:  {folder.log}\n  stop: {_command('stop', folder.path)}")


def _command(name: str, *folders: Path) -> str:
    """One that works with no environment activated."""
    program = Path(sys.executable).with_name("avlm")
    return shlex.join(map(str, [*([program] if program.exists() else [sys.executable, "-m", "avlm"]), name, *folders]))


@_any_failure_is_status_1()
def suite() -> None:
    """Start a pipeline for each run of the file that SUITE_CONFIG names."""
    from avlm.workflow.suite import logs_of, plan_suite
    from avlm.workflow.suite_file import read_suite

    runs, causes = plan_suite(read := read_suite()), {}
    for number, (name, variables, planned) in enumerate(runs, start=1):
        if planned.settings.dry_run:
            typer.echo(f"Would start run {number}/{len(runs)}: {name}")
            continue
        if was_stopped_meanwhile(logs_of(read)):
            causes[name] = f"the suite was stopped, as {PipelineFolder(logs_of(read)).stop_file} says"
            continue
        typer.echo(f"Starting run {number}/{len(runs)}: {name}")
        try:
            with replaced(variables):
                _start(planned.folder)
        except RunError as error:
            causes[name] = str(error)
    if logs_of(read).exists():
        folders = [run.pipeline.inference_dir for run in runs]
        parents = {folder.parent for folder in folders}
        typer.echo(f"To watch the suite: {_command('status', logs_of(read))}")
        typer.echo(f"To stop all of it:  {_command('stop', logs_of(read))}")
        if folders:
            typer.echo(f"To compare its runs: {_command('compare', *(parents if len(parents) == 1 else folders))}")
    if causes:
        raise RunError(f"{len(causes)} of {len(runs)} runs did not start.\n{by_cause(causes)}")


@_any_failure_is_status_1()
def stage(name: Annotated[Literal["mcq", "judge", "judge_eval", "judge_summary"], typer.Argument()]) -> None:
    """Run one of the pipeline's scoring stages on INFERENCE_DIR, as its wrapper script does."""
    from avlm.workflow.scoring import run_stage

    run_stage(name)


@_any_failure_is_status_1()
def stop(
    folder: Annotated[Path, typer.Argument(help="A pipeline's folder, one that holds several, or a run's.")],
) -> None:
    """End a pipeline, a whole suite or a submitted run, and cancel its Slurm jobs. Finished rows are kept."""
    control.stop(find_given(folder))
