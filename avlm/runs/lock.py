"""One live run to a folder. The lock dies with its process, so a dead run never blocks the next."""

import fcntl
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from avlm.errors import RefusedError
from avlm.runs import heartbeat

WATCHED_BEATS = 3
CERTAINLY_DEAD_SECONDS = 600  # more than the clocks of two nodes differ by


@contextmanager
def hold(run_dir: Path) -> Iterator[None]:
    try:
        (run_dir / heartbeat.STATUS).mkdir(parents=True, exist_ok=True)
        file = (run_dir / heartbeat.STATUS / "lock").open("a+")
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise RefusedError(f"can't write to {run_dir}: {error.strerror}; check base_output_dir") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except BlockingIOError:
            file.seek(0)
            if file.read() in ("", platform.node()):
                raise _in_use(run_dir) from None
            locked = False  # NFS keeps the lock of a node that lost power, so the signs of life decide
        except OSError:  # the file system has no locks
            locked = False
        if _beats_elsewhere(run_dir, or_here=not locked):
            raise _in_use(run_dir)
        if locked:
            file.truncate(0)
            file.write(platform.node())
            file.flush()
        heartbeat.clear_signs(run_dir)
        yield


def _beats_elsewhere(run_dir: Path, or_here: bool) -> bool:
    """Lustre and GPFS are often mounted with locks that hold on one node only, so other nodes' signs are watched."""

    def beats() -> set[tuple[int, float]]:
        return {
            (sign.rank, sign.time)
            for sign in heartbeat.read_signs(run_dir)
            if sign.state != "ended"
            and (or_here or sign.host != platform.node())
            and time.time() - sign.time < CERTAINLY_DEAD_SECONDS
        }

    before = beats()
    deadline = time.monotonic() + WATCHED_BEATS * heartbeat.INTERVAL_SECONDS
    while before and time.monotonic() < deadline:
        time.sleep(0.1)
        if beats() - before:
            return True
    return False


def _in_use(run_dir: Path) -> RefusedError:
    signs = heartbeat.read_signs(run_dir)
    holder = f" (process {signs[0].pid} on {signs[0].host})" if signs else ""
    return RefusedError(f"another run is writing to {run_dir}{holder}; stop it, or choose another inference_name")
