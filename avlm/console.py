"""Messages for the user. They go to standard error, and text from data or models is never read as markup."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console


class PlainConsole(Console):
    """A console that prints text as it is. If its reader goes away, as `head` does, the command goes on."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.file.fileno())


console = PlainConsole(stderr=True)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class RunWarning:
    """A warning as a run folder stores it."""

    message: str
    affects_scores: bool = False  # then `score` and `report` show it beside their figures


_collections: list[list[RunWarning]] = []
_subjects: list[tuple[str, set[str]]] = []


def printable(text: str) -> str:
    """Without the characters that would steer a terminal."""
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


def silence() -> None:
    """For every rank but the first: they would all say the same."""
    console.quiet = True


def say(message: str, style: str | None = None) -> None:
    if _subjects:
        subject, said = _subjects[-1]
        if message in said:
            return
        said.add(message)
        message = f"{subject}: {message}" if subject else message
    console.print(printable(message), style=style)


@contextmanager
def about(subject: str, said: set[str]) -> Iterator[None]:
    """Messages within the block name the subject. Those in `said` are left out: a sweep's cells share most."""
    _subjects.append((subject, said))
    try:
        yield
    finally:
        _subjects.pop()


def warn(message: str, affects_scores: bool = False) -> None:
    say(f"warning: {message}", style="yellow")
    record(RunWarning(message, affects_scores))


def record(warning: RunWarning) -> None:
    """For the run folder alone."""
    for collection in _collections:
        collection.append(warning)


@contextmanager
def collect_warnings(into: list[RunWarning] | None = None) -> Iterator[list[RunWarning]]:
    """Yields a list that grows with each warning given within the block."""
    _collections.append([] if into is None else into)
    try:
        yield _collections[-1]
    finally:
        _collections.pop()
