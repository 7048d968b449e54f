"""The keys that the ranks of one attempt share, in torch.distributed's store. Nothing here can time out."""

import math
import time
import uuid
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from avlm.config.environment import RankEnvironment
from avlm.errors import StoppedError
from avlm.runs.heartbeat import comes_within
from avlm.runs.result import Result


def _connect(place: RankEnvironment) -> Any:
    timeout = timedelta(minutes=30)
    if place.store is None:
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    address, _, port = place.store.rpartition(":")
    return dist.TCPStore(address, int(port), timeout=timeout)


class AttemptStore:
    """One attempt's corner of a store that outlives restarts."""

    def __init__(self, place: RankEnvironment) -> None:
        self._whole: Any = dist.HashStore()
        if place.under_torchrun:
            self._whole = _connect(place)
            if place.launch_id is None:  # a user's own torchrun, whose store lasts as long as its restarts
                place = replace(place, launch_id=self._whole.compare_set("avlm/launch", "", uuid.uuid4().hex).decode())
        self.place = place
        if place.rank == 0:
            self.attempt = uuid.uuid4().hex
        else:  # the heartbeat that is there now may be a dead rank 0's
            first = self._last_beat(0)
            comes_within(math.inf, lambda: self._last_beat(0) != first)
            self.attempt = self._last_beat(0).split()[0]
        self.keys: Any = dist.PrefixStore(f"avlm/{self.attempt}", self._whole)

    def connect_again(self, name: str) -> Any:
        """A corner on a connection of its own, since a call that waits blocks all others on the same one."""
        return dist.PrefixStore(f"avlm/{self.attempt}/{name}", self._whole.clone())

    def beat(self) -> None:
        self._whole.set(f"avlm/heartbeat/{self.place.rank}", f"{self.attempt} {time.monotonic()}")

    def heartbeat_of(self, rank: int) -> str | None:
        """None until that rank has joined this attempt."""
        return beat if (beat := self._last_beat(rank)).startswith(self.attempt) else None

    def _last_beat(self, rank: int) -> str:
        key = f"avlm/heartbeat/{rank}"
        return self._whole.get(key).decode() if self._whole.check([key]) else ""

    def end(self, result: Result) -> None:
        """Ends the attempt for all ranks, unless it has ended."""
        if result.summary is None and self.place.rank > 0:
            result.message = f"rank {self.place.rank}: {result.message}"
        self.keys.compare_set("result", "", result.model_dump_json())

    def stop(self, why: str) -> None:
        message = f"stopped early: {why}. The rows so far are saved, and --resume goes on."
        self.end(Result.of_error(StoppedError(message)))
