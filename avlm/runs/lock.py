"""One live run to a folder. The lock dies with its process, so a dead run never blocks the next."""

import fcntl
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from avlm.console import say
from avlm.errors import RefusedError, StoppedError
from avlm.runs import heartbeat

_LOCK = f"{heartbeat.STATUS}/lock"


class LockedFolder(NamedTuple):
    """The folder that this process locked, which may since have been moved, emptied or deleted."""

    name: Path
    pinned: Path  # follows the folder when it is moved
    lock: os.stat_result

    def is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat((path / _LOCK).stat(), self.lock)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def require_in_place(self) -> None:
        """Another run may have taken the name, and whatever follows this run would read that one's files."""
        if self.is_at(self.name):
            return
        if self.is_at(self.pinned):
            raise StoppedError(
                f"stopped, because {self.name} was moved to {self.pinned.resolve()}. "
                "The rows so far are saved there, and --resume with that name goes on."
            )
        raise StoppedError(f"stopped, because the run's files are no longer in {self.name}")


@contextmanager
def pin(run_dir: Path) -> Iterator[Path]:
    """A path to the folder that has this name now, and never to one that takes the name later."""
    try:
        (run_dir / heartbeat.STATUS).mkdir(parents=True, exist_ok=True)
        descriptor = os.open(run_dir, os.O_RDONLY | os.O_DIRECTORY)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise RefusedError(f"can't write to {run_dir}: {error.strerror}; check base_output_dir") from None
    pinned = Path(f"/proc/self/fd/{descriptor}")
    try:
        yield pinned
    except OSError as error:
        if str(error.filename).startswith(f"{pinned}/"):
            error.filename = str(run_dir / Path(error.filename).relative_to(pinned))
        raise
    finally:
        os.close(descriptor)


@contextmanager
def hold(run_dir: Path, holds_sweep: bool = False) -> Iterator[LockedFolder]:
    """Whoever `holds_sweep`, the one that this is a cell of, knows already that no other sweep is alive there."""
    with pin(run_dir) as pinned, (pinned / _LOCK).open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except BlockingIOError:
            file.seek(0)
            if file.read() in ("", platform.node()):
                raise _in_use(run_dir) from None
            locked = False  # NFS keeps the lock of a node that lost power, so the heartbeats decide
        except OSError:  # the file system has no locks
            locked = False
        if _beats_elsewhere(pinned, or_here=not locked, or_sweeps=not holds_sweep):
            raise _in_use(run_dir)
        if locked:
            file.truncate(0)
            file.write(platform.node())
            file.flush()
        heartbeat.clear_heartbeats(pinned)
        folder = LockedFolder(run_dir, pinned, os.fstat(file.fileno()))
        try:
            yield folder
        except FileNotFoundError:
            folder.require_in_place()  # the likely cause
            raise


def _beats_elsewhere(run_dir: Path, or_here: bool, or_sweeps: bool) -> bool:
    """Lustre and GPFS are often mounted with locks that hold on one node only, so other nodes' beats are watched."""

    def beats() -> dict[tuple[int, float], float]:
        unended = (beat for beat in heartbeat.read_heartbeats(run_dir) if beat.state != "ended")
        doubtful = (beat for beat in unended if or_sweeps or not beat.for_sweep)
        return {(beat.rank, beat.time): beat.age() for beat in doubtful if or_here or beat.host != platform.node()}

    if not (before := beats()):
        return False
    # An old beat is watched briefly too, as its node's clock may only be behind.
    seconds = max(heartbeat.DEAD_SECONDS - min(before.values()), 3 * heartbeat.BEAT_SECONDS)
    say(f"an earlier attempt never said that it ended; waiting up to {seconds:.0f} s for a sign of its life")
    return heartbeat.comes_within(seconds, lambda: beats().keys() - before.keys())


def _in_use(run_dir: Path) -> RefusedError:
    beats = heartbeat.read_heartbeats(run_dir)
    holder = f" (process {beats[0].pid} on {beats[0].host})" if beats else ""
    return RefusedError(f"another run is writing to {run_dir}{holder}; stop it, or choose another inference_name")
