"""Folders that appear whole or not at all. It imports only the standard library, as a node's first program needs it."""

import fcntl
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def build_aside(folder: Path) -> Iterator[Path]:
    """Yields an empty draft, which becomes `folder` if the block ends well."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent, ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, folder.name)  # made with the user's permissions, unlike its parent
        draft.mkdir()
        yield draft
        draft.rename(folder)


def build_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """For a cache that many jobs may want at once.

    The lock only saves work. Where it doesn't reach other nodes, the first rename wins.
    """
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("a") as lock:
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not folder.exists():
                with build_aside(folder) as draft:
                    fill(draft)
        except OSError:
            if not folder.exists():
                raise
