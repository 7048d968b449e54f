"""Each rank's last sign of life, as a small file that any machine can read."""

import contextlib
import os
import platform
import threading
import time
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from avlm.runs.files import publish

STATUS = "status"
INTERVAL_SECONDS = 3
State = Literal["loading", "answering", "waiting", "merging", "ended"]


class Sign(BaseModel):
    rank: int
    state: State = "loading"
    host: str = Field(default_factory=platform.node)
    pid: int = Field(default_factory=os.getpid)
    slurm_job_id: str | None = Field(default_factory=lambda: os.environ.get("SLURM_JOB_ID"))
    time: float = 0
    answering_since: float | None = None
    rows: int = 0  # saved in this attempt


def read_signs(run_dir: Path) -> list[Sign]:
    signs = []
    for path in (run_dir / STATUS).glob("rank_*.json"):
        with contextlib.suppress(OSError, ValueError):  # being replaced, or cleared by a new attempt
            signs.append(Sign.model_validate_json(path.read_bytes()))
    return sorted(signs, key=lambda sign: sign.rank)


def clear_signs(run_dir: Path) -> None:
    for path in (run_dir / STATUS).glob("rank_*.json"):
        path.unlink(missing_ok=True)


class Heartbeat:
    """Writes `sign` every few seconds, from a thread."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        self.sign = Sign(rank=rank)
        self._path = run_dir / STATUS / f"rank_{rank}.json"
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._write()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self.announce("ended")

    def announce(self, state: State) -> None:
        self.sign.state = state
        if state == "answering":
            self.sign.answering_since = time.time()
        self._write()

    def _keep_writing(self) -> None:
        while not self._ended.wait(INTERVAL_SECONDS):
            self._write()

    def _write(self) -> None:
        self.sign.time = time.time()
        with contextlib.suppress(OSError):  # a full disk is for the journal to report
            self._path.parent.mkdir(exist_ok=True)
            with publish(self._path) as file:
                file.write(self.sign.model_dump_json().encode())
