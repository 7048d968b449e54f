"""Writing files: whether a folder allows it, and so that readers see either the old file or all of the new one."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from avlm.errors import NO_ROOM, NOT_ALLOWED, RefusedError, RunError, naming

_WRONG_PLACE = (*NOT_ALLOWED, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENOENT, errno.ENAMETOOLONG)


def require_writable(folder: Path, key: str) -> None:
    """Changes nothing, so that a dry run can ask too. `key` is the setting that would move the folder."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):  # noqa: PTH112 (never raises)
        raise RefusedError(f"can't write to {folder}: {nearest} is not a folder that you may write to; check {key}")


@contextmanager
def writing_to(place: Path, key: str | None = None) -> Iterator[None]:
    """Ends the command on any error from the disk, naming the place and the setting that would move it."""
    try:
        yield
    except OSError as error:
        problem = f"can't write to {place}: {error.strerror or error}"
        if error.errno in _WRONG_PLACE:
            raise RefusedError(f"{problem}; check {key}" if key else problem) from None
        if error.errno in NO_ROOM:
            problem += f"; make room there, or change {key}" if key else "; make room there"
        raise RunError(problem) from None


@contextmanager
def publish(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")  # a rename can't cross file systems
    with naming(path):
        try:
            with draft.open("wb", buffering=1 << 20) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def publish_text(path: Path, text: str) -> None:
    with publish(path) as file:
        file.write(text.encode(errors="replace"))


def write_private(path: Path, content: bytes) -> None:
    """For what may hold a token. The file is made anew, since whoever has an old one open could go on reading it."""
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)


def end_torn_line(path: Path) -> None:
    """Readies a file for appending: a last line that a crash tore must not spoil the next one."""
    with naming(path), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")
