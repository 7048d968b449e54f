"""The folders that a launcher writes to. A failure names the folder, and the key that would move it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from avlm.errors import NO_ROOM, NOT_ALLOWED, RefusedError, RunError
from avlm.runs.files import obstacle_to_writing

_CANNOT_WRITE = (*NOT_ALLOWED, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)


@contextmanager
def writing_to(folder: Path, key: str) -> Iterator[None]:
    """For a block that writes there, since the error of a failed write names no file."""
    try:
        yield
    except OSError as error:
        problem = f"can't write to {folder}: {error.strerror}"
        if error.errno in NO_ROOM:
            raise RunError(f"{problem}; make room there, or change {key}") from None
        if error.errno in _CANNOT_WRITE:
            raise RefusedError(f"{problem}; check {key}") from None
        raise


def make_folder(folder: Path, key: str) -> None:
    with writing_to(folder, key):
        folder.mkdir(parents=True, exist_ok=True)


def require_writable(folder: Path, key: str) -> None:
    """Changes nothing, so that a dry run can ask too."""
    if nearest := obstacle_to_writing(folder):
        raise RefusedError(f"can't write to {folder}: {nearest} is not a folder that you may write to; check {key}")


def write_private(path: Path, content: bytes) -> None:
    """For what may hold a token. The file is made anew, since whoever has an old one open could go on reading it."""
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
