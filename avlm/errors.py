"""The errors that users meet, and the exit statuses that go with them."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)


class ExitStatus(IntEnum):
    """A command's exit status, which tells scripts how it ended."""

    DONE = 0
    CRASHED = 1
    REFUSED = 2
    FAILED_ROWS = 3
    STOPPED = 4


FINISHED = (ExitStatus.DONE, ExitStatus.FAILED_ROWS)


class RunError(Exception):
    """An error that ends a command with a message and an exit status, and no traceback."""

    status = ExitStatus.CRASHED


class RefusedError(RunError):
    """The settings, data or checkpoint can't be used. The message names the cause and the mend."""

    status = ExitStatus.REFUSED


class StoppedError(RunError):
    """The run ended early with its journals intact, and can be resumed."""

    status = ExitStatus.STOPPED


class RowError(Exception):
    """A row or clip can't be answered. It fails alone, with this message as its reason."""


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Names the place in an error from writing there, which by itself names a temporary file or none."""
    try:
        yield
    except OSError as error:
        if error.errno in (*NO_ROOM, *NOT_ALLOWED):
            raise OSError(error.errno, error.strerror, str(place)) from None
        raise


def describe(error: BaseException) -> str:
    """One line for a record's `error` field."""
    text = " ".join(str(error).split())
    return text if isinstance(error, RowError) else f"{type(error).__name__}: {text}"


def broken_rule(message: str) -> str:
    """pydantic's message, without the opening words that ours replace."""
    return message.removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")


def list_names(names: list[str], limit: int = 5) -> str:
    """The first few names and a count of the rest."""
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def by_cause(causes: Mapping[str, str]) -> str:
    """Each cause once, after the names of those that it struck."""
    struck: dict[str, list[str]] = {}
    for name, cause in causes.items():
        struck.setdefault(cause, []).append(name)
    return "\n".join(f"{list_names(names, 3)}: {cause}" for cause, names in struck.items())


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
