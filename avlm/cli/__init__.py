"""The command line. A command's module parses and prints, and imports the rest only when it runs."""

import errno
import sys
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from avlm import __version__
from avlm.cli import (
    check,
    compare,
    demo,
    export,
    judge,
    link,
    merge,
    report,
    run,
    score,
    settings,
    shell,
    status,
    submit,
    workflow,
)
from avlm.console import say
from avlm.errors import NO_ROOM, NOT_ALLOWED, ExitStatus, RefusedError, RunError
from avlm.processes import interrupt_on_signals

COMMANDS = (
    demo.demo, run.run, check.check, submit.submit, shell.shell, status.status, merge.merge, score.score, judge.judge,
    compare.compare, report.report, workflow.pipeline, workflow.suite, workflow.stage, workflow.stop, link.link,
    export.export, settings.settings,
)  # fmt: skip


class _Command(TyperCommand):
    """A command that refuses a flag given twice, of which the parser would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if given.count(option) > 1 and not option.multiple and not getattr(option, "is_flag", False):
                raise RefusedError(f"{option.opts[0]} is given twice, and takes one value")
        return super().parse_args(ctx, args)


def main() -> NoReturn:
    app = _app(COMMANDS)
    app.callback()(_own_flags)
    _execute(app, "avlm")


def run_as_driver() -> NoReturn:
    """`avlm run` without the word `run`."""
    _execute(_app([run.run]))


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"avlm {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)


def _own_flags(version: Annotated[bool, _VERSION] = False) -> None:
    """Answers JSONL files of questions about video clips with an audio-video model."""


def _app(commands: Iterable[Callable[..., None]]) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"token_normalize_func": lambda flag: flag.replace("_", "-")},
    )
    for command in commands:
        app.command(cls=_Command)(command)
    return app


def _execute(app: typer.Typer, name: str | None = None) -> NoReturn:
    interrupt_on_signals()
    try:
        app(prog_name=name)
    except RunError as error:
        say(f"error: {error}", style="red")
        sys.exit(error.status)
    except OSError as error:
        if error.errno in NO_ROOM:
            say(f"error: there is no room to write ({error})", style="red")
            sys.exit(ExitStatus.CRASHED)
        if error.errno not in (errno.ENAMETOOLONG, *NOT_ALLOWED) or error.filename is None:
            raise
        say(f"error: {error.filename}: {error.strerror}", style="red")
        sys.exit(ExitStatus.REFUSED)
    sys.exit(ExitStatus.DONE)
