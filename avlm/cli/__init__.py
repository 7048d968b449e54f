"""The command line. A command's module parses and prints, and imports the rest only when it runs."""

import errno
import sys
from collections.abc import Callable
from typing import NoReturn

import typer

from avlm.cli import check, demo, export, merge, run, shell, status, submit
from avlm.console import say
from avlm.errors import NO_ROOM, ExitStatus, RunError
from avlm.processes import interrupt_on_signals

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "run": run.run,
    "check": check.check,
    "submit": submit.submit,
    "shell": shell.shell,
    "status": status.status,
    "merge": merge.merge,
    "export": export.export,
}


def main() -> NoReturn:
    _execute(COMMANDS)


def run_as_driver() -> NoReturn:
    """`avlm run` without the word `run`."""
    _execute({"run": run.run})


def _execute(commands: dict[str, Callable[..., None]]) -> NoReturn:
    app = typer.Typer(
        help="Answers JSONL files of questions about video clips with an audio-video model.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name, command in commands.items():
        app.command(name)(command)
    interrupt_on_signals()
    try:
        app()
    except RunError as error:
        say(f"error: {error}", style="red")
        sys.exit(error.status)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            say(f"error: {error.filename}: {error.strerror}", style="red")
            sys.exit(ExitStatus.REFUSED)
        if error.errno not in NO_ROOM:
            raise
        say(f"error: there is no room to write ({error})", style="red")
        sys.exit(ExitStatus.CRASHED)
    sys.exit(ExitStatus.DONE)
