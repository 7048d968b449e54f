"""The ranks of one attempt: how they wait for each other, and how they leave.

A rank that crashes just dies: torchrun then ends the others and starts them all again. Every other ending is agreed on
through the store, so that all ranks leave together and nothing is restarted.
"""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from torch.distributed import PrefixStore

from avlm.config.environment import RankEnvironment
from avlm.driver.monitor import Monitor
from avlm.driver.store import AttemptStore
from avlm.errors import NO_ROOM, RunError
from avlm.processes import repeat_lost_interrupts
from avlm.runs.heartbeat import POLL_SECONDS, comes_within
from avlm.runs.result import Result
from avlm.runs.summary import Summary

LEAVE_SECONDS = 120


class _AttemptEnded(KeyboardInterrupt):
    """Another rank has ended the attempt. As a KeyboardInterrupt, it is never mistaken for a row's failure."""


class Team:
    """The ranks of an attempt, as one of them sees them."""

    def __init__(self, place: RankEnvironment) -> None:
        self.store = AttemptStore(place)
        self.monitor = Monitor(self.store, on_end=self._signal_the_work)
        self.place, self.rank, self.size, self.leads = self.store.place, place.rank, place.ranks, place.rank == 0
        self._interruptible = self._is_in_replica = False

    def run(self, work: Callable[[], Summary | None]) -> Summary:
        """Every rank gets rank 0's summary, or the first refusal or stop that any rank met."""
        if self.place.under_torchrun:
            signal.signal(signal.SIGUSR2, self._interrupt)
            repeat_lost_interrupts()
        with self.monitor:
            self._work_until_ended(work)
            result = Result.model_validate_json(self.receive("result"))
            self.add("left")
            if self.leads:  # it may host the store, so it leaves last
                comes_within(LEAVE_SECONDS, lambda: self.add("left", 0) >= self.size)
        return result.unwrap()

    def add(self, counter: str, amount: int = 1) -> int:
        return self.store.keys.add(counter, amount)

    def receive(self, key: str) -> bytes:
        self.wait_until(lambda: self.store.keys.check([key]))
        return self.store.keys.get(key)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Polls, because a blocking call to the store would have a time limit and would shut out signals."""
        while not condition():
            self.leave_if_ended()
            time.sleep(POLL_SECONDS)

    def gather(self, name: str, members: int) -> None:
        """Waits until that many ranks have come here. Either all of them go on, or none does."""
        verdict = f"{name}/verdict"
        if self.add(f"{name}/present") == members:
            self.store.keys.compare_set(verdict, "", "go")
        # `wait_until` could leave without a verdict.
        while not self.monitor.has_ended and not self.store.keys.check([verdict]):
            time.sleep(POLL_SECONDS)
        if self.store.keys.compare_set(verdict, "", "off") != b"go":
            raise _AttemptEnded

    def meet(self, name: str, members: int) -> Any:
        """Waits for the other members of a replica, and returns a store for them alone.

        A rank that was interrupted within an exchange would hang the others. So from here on these ranks are not
        interrupted, and learn of the end by `leave_if_ended`.
        """
        self._interruptible = False
        self.gather(name, members)
        self._is_in_replica = True
        return PrefixStore(name, self.store.keys)

    def leave_if_ended(self) -> None:
        if self._is_in_replica and self.monitor.has_ended:
            raise _AttemptEnded

    def _work_until_ended(self, work: Callable[[], Summary | None]) -> None:
        try:
            try:
                self._interruptible = True
                summary = work()
            finally:
                self._interruptible = self._is_in_replica = self.monitor.is_answering = False
        except _AttemptEnded:
            return
        except RunError as error:
            self.store.end(Result.of_error(error))
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            self.store.stop(f"there is no room to write ({error}); free some space")
        else:
            if summary:
                self.store.end(Result(summary=summary))

    def _signal_the_work(self) -> None:
        if self._interruptible:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    def _interrupt(self, *_: object) -> None:
        if self._interruptible:
            self._interruptible = False
            raise _AttemptEnded
