"""Which clips a rank held when it died, or which model it was loading, so that the next attempt knows what to blame."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from avlm.errors import StoppedError
from avlm.runs.heartbeat import STATUS

MAX_CRASHES = 3  # one beside other clips, then two alone


class CrashLog:
    """A rank's list of the clips that it holds. It is removed when the rank ends for any reason but a crash."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._path = run_dir / STATUS / f"rank_{rank}.flight"
        self._file = self._path.open("wb", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._file.close()
        if not isinstance(error, Exception) or isinstance(error, StoppedError | OSError):
            self._path.unlink(missing_ok=True)

    def entered(self, clip: int) -> None:
        self._file.write(b"+%d\n" % clip)

    def left(self, clip: int) -> None:
        self._file.write(b"-%d\n" % clip)


def clips_in_crashes(run_dir: Path) -> set[int]:
    held: set[int] = set()
    for path in (run_dir / STATUS).glob("rank_*.flight"):
        for line in path.read_bytes().split(b"\n")[:-1]:
            with contextlib.suppress(ValueError):  # a node that lost power may leave anything
                (held.add if line.startswith(b"+") else held.discard)(int(line[1:]))
    return held


def clear_crash_logs(run_dir: Path) -> None:
    for path in (run_dir / STATUS).glob("rank_*.flight"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def marking_load(run_dir: Path, rank: int) -> Iterator[None]:
    """A rank that dies leaves its mark. So does one that is too deep in native code to end when torchrun asks."""
    (mark := run_dir / STATUS / f"rank_{rank}.loading").touch()
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)


def take_load_marks(run_dir: Path) -> bool:
    """Whether a rank has died while loading the run's model, since this was last asked."""
    marks = list((run_dir / STATUS).glob("rank_*.loading"))
    for mark in marks:
        mark.unlink(missing_ok=True)
    return bool(marks)
