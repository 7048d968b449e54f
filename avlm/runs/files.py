"""Writing files: whether a folder allows it, and so that readers see either the old file or all of the new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from avlm.errors import naming


def obstacle_to_writing(folder: Path) -> Path | None:
    """The last part of the path that exists, if that is no folder which this user may write to."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    is_writable = os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)  # noqa: PTH112 (never raises)
    return None if is_writable else nearest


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


def end_torn_line(path: Path) -> None:
    """Readies a file for appending: a last line that a crash tore must not spoil the next one."""
    with naming(path), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")
