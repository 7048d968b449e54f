"""The ranks of one attempt. They share a few keys in torch.distributed's store, and no collective that could time out.

A rank that crashes just dies: torchrun then ends the others and starts them all again. Every other ending is agreed on
through the store, so that all ranks leave together and nothing is restarted.
"""

import faulthandler
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from avlm.config.rank_environment import RankEnvironment
from avlm.errors import NO_ROOM, ExitStatus, RunError, StoppedError
from avlm.processes import repeat_lost_interrupts
from avlm.runs.result import Result
from avlm.runs.summary import Summary

POLL_SECONDS = 0.1
STALL_SECONDS = 30 * 60
LEAVE_SECONDS = 120
SILENT_SECONDS = 5 * 60
ROLL_CALL_SECONDS = 2


class _Overtaken(KeyboardInterrupt):
    """Another rank has ended the attempt. As a KeyboardInterrupt, it is never mistaken for a row's failure."""


class Team:
    def __init__(self, place: RankEnvironment) -> None:
        self.place = place
        self.rank, self.size, self.leads = place.rank, place.ranks, place.rank == 0
        self.rows_saved = 0  # by this rank
        self.on_progress: Callable[[int], None] | None = None  # given the rows saved by all ranks
        self.is_answering = False
        self._rows_reported = 0
        self._last_progress = time.monotonic()
        self._interruptible = self._is_in_replica = self._has_ended = False
        self._done = threading.Event()
        self._shared: Any = dist.HashStore()
        if place.under_torchrun:
            self._shared = next(dist.rendezvous("env://", timeout=timedelta(minutes=30)))[0]
            if place.launch_id is None:  # a user's own torchrun, whose store lasts as long as its restarts
                launch_id = self._shared.compare_set("avlm/launch", "", uuid.uuid4().hex).decode()
                self.place = replace(place, launch_id=launch_id)
        self._beats: dict[int, tuple[int, float]] = {}  # each rank's count, and when it was first seen
        self._session = uuid.uuid4().hex if self.leads else self._live_session()
        self._store: Any = dist.PrefixStore(f"avlm/{self._session}", self._shared)

    def _live_session(self) -> str:
        """The store outlives a restart. Only a pulse that changes comes from the present rank 0."""
        self.wait_until(lambda: self._shared.check(["avlm/pulse"]))
        first = self._shared.get("avlm/pulse")
        while (pulse := self._shared.get("avlm/pulse")) == first:
            time.sleep(POLL_SECONDS)
        return pulse.decode().split()[0]

    def add(self, counter: str, amount: int = 1) -> int:
        return self._store.add(counter, amount)

    def post(self, key: str, value: bytes = b"") -> None:
        self._store.set(key, value)

    def receive(self, key: str) -> bytes:
        self.wait_until(lambda: self._store.check([key]))
        return self._store.get(key)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Polls, because a blocking call to the store would have a time limit and would shut out signals."""
        while not condition():
            self.leave_if_ended()
            time.sleep(POLL_SECONDS)

    def gather(self, name: str, members: int) -> None:
        """Waits until that many ranks have come here. Either all of them go on, or none does."""
        verdict = f"{name}/verdict"
        if self.add(f"{name}/present") == members:
            self._store.compare_set(verdict, "", "go")
        while not self._has_ended and not self._store.check([verdict]):  # `wait_until` could leave without a verdict
            time.sleep(POLL_SECONDS)
        if self._store.compare_set(verdict, "", "off") != b"go":
            raise _Overtaken

    def meet(self, name: str, members: int) -> Any:
        """Waits for the other members of a replica, and returns a store for them alone.

        A rank that was interrupted within an exchange would hang the others. So from here on these ranks are not
        interrupted, and learn of the end by `leave_if_ended`.
        """
        self._interruptible = False
        self.gather(name, members)
        self._is_in_replica = True
        return dist.PrefixStore(name, self._store)

    def leave_if_ended(self) -> None:
        if self._is_in_replica and self._has_ended:
            raise _Overtaken

    def run(self, work: Callable[[], Summary | None]) -> Summary:
        """Every rank gets rank 0's summary, or the first refusal or stop that any rank met."""
        if self.place.under_torchrun:
            signal.signal(signal.SIGUSR2, self._interrupt)
            repeat_lost_interrupts()
        watcher = threading.Thread(target=self._watch, name="team", daemon=True)
        watcher.start()
        try:
            self._work_until_ended(work)
            result = Result.model_validate_json(self.receive("result"))
            self.add("left")
            deadline = time.monotonic() + LEAVE_SECONDS  # rank 0 may host the store, so it leaves last
            self.wait_until(lambda: not self.leads or self.add("left", 0) >= self.size or time.monotonic() > deadline)
        finally:
            self._done.set()
            watcher.join()
        return result.unwrap()

    def _work_until_ended(self, work: Callable[[], Summary | None]) -> None:
        try:
            try:
                self._interruptible = True
                summary = work()
            finally:
                self._interruptible = self._is_in_replica = self.is_answering = False
        except _Overtaken:
            return
        except RunError as error:
            self._end(Result.of_error(error))
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            self._stop(f"there is no room to write ({error}); free some space")
        else:
            if summary:
                self._end(Result(summary=summary))

    def _stop(self, why: str) -> None:
        self._end(
            Result.of_error(StoppedError(f"stopped early: {why}. The rows so far are saved, and --resume goes on."))
        )

    def _end(self, result: Result) -> None:
        if result.summary is None and not self.leads:
            result.message = f"rank {self.rank}: {result.message}"
        self._store.compare_set("result", "", result.model_dump_json())

    def _interrupt(self, *_: object) -> None:
        if self._interruptible:
            self._interruptible = False
            raise _Overtaken

    def _watch(self) -> None:
        try:
            if self.add(f"joined/{self.rank}") > 1:
                self._stop(f"rank {self.rank} was restarted, but not the others, as they are with --rdzv-backend=c10d")
            next_roll_call = 0.0
            while not self._done.wait(POLL_SECONDS):
                if self.size > 1 and time.monotonic() >= next_roll_call:
                    next_roll_call = time.monotonic() + ROLL_CALL_SECONDS
                    self._call_the_roll()
                self._report_progress()
                if self.place.under_torchrun:
                    self._look_for_the_end()
        except dist.DistError:
            # Without the store, torchrun is gone too, and nobody else would end this rank.
            if not self._done.wait(5):
                os._exit(ExitStatus.CRASHED)

    def _report_progress(self) -> None:
        new_rows = self.rows_saved - self._rows_reported
        self._rows_reported += new_rows
        if new_rows or not self.is_answering:
            self._last_progress = time.monotonic()
        if new_rows or self.leads:
            total = self.add("rows", new_rows)
            if report := self.on_progress:
                with suppress(OSError):  # a log on a full disk must not end this thread
                    report(total)

    def _call_the_roll(self) -> None:
        """A static torchrun doesn't learn of a death on another node, whose clips would wait for ever."""
        self.add(f"beats/{self.rank}")
        for rank in range(1, self.size) if self.leads else ():
            count = self.add(f"beats/{rank}", 0)
            if not count or self._beats.get(rank, (0, 0))[0] != count:
                self._beats[rank] = (count, time.monotonic())
            elif time.monotonic() - self._beats[rank][1] > SILENT_SECONDS:
                self._beats[rank] = (count, time.monotonic())
                self._stop(f"rank {rank} has given no sign of life for {SILENT_SECONDS} s")

    def _look_for_the_end(self) -> None:
        if self.leads:
            self._shared.set("avlm/pulse", f"{self._session} {time.monotonic()}")
            if self.place.stop_file and self.place.stop_file.exists():
                self._stop("the job was asked to stop")
        self._has_ended = self._store.check(["result"])
        if self._interruptible and self._has_ended:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        if time.monotonic() - self._last_progress > STALL_SECONDS:
            os.write(
                2, f"rank {self.rank} has finished no row for {STALL_SECONDS} s, and ends to be restarted\n".encode()
            )
            faulthandler.dump_traceback(2)
            os._exit(ExitStatus.CRASHED)
