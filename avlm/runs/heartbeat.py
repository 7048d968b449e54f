"""Whether a rank is alive. There is one rule: a live rank's heartbeat keeps changing.

A rank beats in a small file, which any machine can read, and in the store that it shares with its team.
"""

import contextlib
import os
import platform
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from avlm.config.environment import slurm_job_id
from avlm.runs.files import publish_text

STATUS = "status"
BEAT_SECONDS = 3
DEAD_SECONDS = 120  # of silence, for the team, the lock and `avlm status` alike. NFS may hide a beat for a minute
POLL_SECONDS = 0.1
State = Literal["loading", "answering", "waiting", "merging", "ended"]


class Silence:
    """How long a value has stood still. Only the watcher's own clock counts, since nodes' clocks may differ."""

    def __init__(self, read: Callable[[], object]) -> None:
        """`read` gives None while no change is due."""
        self._read, self._value, self._since = read, read(), time.monotonic()

    def seconds(self) -> float:
        if (value := self._read()) is None or value != self._value:
            self._value, self._since = value, time.monotonic()
        return time.monotonic() - self._since


def comes_within(seconds: float, sign: Callable[[], object]) -> bool:
    deadline = time.monotonic() + seconds
    while not (has_come := bool(sign())) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return has_come


class Heartbeat(BaseModel):
    """A rank's last word."""

    rank: int
    state: State = "loading"
    host: str = Field(default_factory=platform.node)
    pid: int = Field(default_factory=os.getpid)
    slurm_job_id: str | None = Field(default_factory=slurm_job_id)
    time: float = 0
    answering_since: float | None = None
    rows: int = 0  # saved in this attempt
    for_sweep: bool = False  # it stands in a cell for all the ranks that beat in the sweep's folder

    def age(self) -> float:
        """In seconds, if this node's clock agrees with the rank's."""
        return max(0.0, time.time() - self.time)


def read_heartbeats(run_dir: Path) -> list[Heartbeat]:
    beats = []
    for path in (run_dir / STATUS).glob("rank_*.json"):
        with contextlib.suppress(OSError, ValueError):  # being replaced, or cleared by a new attempt
            beats.append(Heartbeat.model_validate_json(path.read_bytes()))
    return sorted(beats, key=lambda beat: beat.rank)


def clear_heartbeats(run_dir: Path) -> None:
    for path in (run_dir / STATUS).glob("rank_*.json"):
        path.unlink(missing_ok=True)


class HeartbeatFile:
    """A rank's file in the run folder, which a thread keeps writing."""

    def __init__(self, run_dir: Path, rank: int, for_sweep: bool = False) -> None:
        self.beat = Heartbeat(rank=rank, for_sweep=for_sweep)
        self._path = run_dir / STATUS / f"rank_{rank}.json"
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._write()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        if not self._ended.is_set():
            self._ended.set()
            self._thread.join()
            self.announce("ended")

    def announce(self, state: State) -> None:
        self.beat.state = state
        if state == "answering" and not self.beat.for_sweep and not self.beat.answering_since:
            self.beat.answering_since = time.time()
        self._write()

    def _keep_writing(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            self._write()

    def _write(self) -> None:
        self.beat.time = time.time()
        with contextlib.suppress(OSError):  # a full disk is for the journal to report
            self._path.parent.mkdir(exist_ok=True)
            publish_text(self._path, self.beat.model_dump_json())
