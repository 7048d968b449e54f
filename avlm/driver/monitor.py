"""A rank's second thread. It beats for the rank, and notices whatever ends an attempt from outside the work."""

import faulthandler
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

import torch.distributed as dist

from avlm.driver.store import AttemptStore
from avlm.errors import ExitStatus
from avlm.runs import heartbeat
from avlm.runs.heartbeat import POLL_SECONDS, Silence
from avlm.runs.nfs import has_appeared

STALL_SECONDS = 30 * 60  # of a rank that beats but finishes no row


class Monitor:
    """The thread, as a context. It calls `on_end` again and again once any rank has ended the attempt."""

    def __init__(self, store: AttemptStore, on_end: Callable[[], None]) -> None:
        self.rows_saved = 0  # by this rank
        self._saved_by_run: Counter[int] = Counter()
        self.is_answering = self.has_ended = False
        self.on_progress: Callable[[int], None] | None = None  # given the rows saved by all ranks
        self._store, self._place, self._on_end = store, store.place, on_end
        self._reported_by_run: Counter[int] = Counter()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def count_row(self, run: int) -> None:
        self._saved_by_run[run] += 1
        self.rows_saved += 1

    def rows_of(self, run: int) -> int:
        """Saved by all ranks, as far as they have told."""
        return self._store.keys.add(f"rows/{run}", 0)

    def _run(self) -> None:
        try:
            self._watch()
        except dist.DistError:
            # Without the store, torchrun is gone too, and nobody else would end this rank.
            if not self._done.wait(5):
                os._exit(ExitStatus.CRASHED)

    def _watch(self) -> None:
        store, rank = self._store, self._place.rank
        if store.keys.add(f"joined/{rank}", 1) > 1:
            store.stop(f"rank {rank} was restarted, but not the others, as they are with --rdzv-backend=c10d")
        # A static torchrun doesn't learn of a death on another node, whose clips would wait for ever.
        watched = range(1, self._place.ranks) if rank == 0 else ()
        others = {other: Silence(partial(store.heartbeat_of, other)) for other in watched}
        stall, next_beat = Silence(lambda: self.rows_saved if self.is_answering else None), 0.0
        while not self._done.wait(POLL_SECONDS):
            self._report_progress()
            if not self._place.under_torchrun:
                continue
            if (is_due := time.monotonic() >= next_beat) or rank == 0:  # the others wait for its beat to join
                store.beat()
            if is_due:
                next_beat = time.monotonic() + heartbeat.BEAT_SECONDS
                if dead := [other for other, silence in others.items() if silence.seconds() > heartbeat.DEAD_SECONDS]:
                    store.stop(f"rank {dead[0]} has given no sign of life for {heartbeat.DEAD_SECONDS} s")
            if rank == 0 and self._place.stop_file and has_appeared(self._place.stop_file):
                store.stop("the job was asked to stop")
            self.has_ended = store.keys.check(["result"])
            if self.has_ended:
                self._on_end()
            if stall.seconds() > STALL_SECONDS:
                os.write(2, f"rank {rank} has finished no row for {STALL_SECONDS} s, and ends to restart\n".encode())
                faulthandler.dump_traceback(2)
                os._exit(ExitStatus.CRASHED)

    def _report_progress(self) -> None:
        new_rows = self._saved_by_run.copy() - self._reported_by_run
        self._reported_by_run += new_rows
        for run, rows in new_rows.items():
            self._store.keys.add(f"rows/{run}", rows)
        if new_rows or self._place.rank == 0:
            total = self._store.keys.add("rows", new_rows.total())
            if report := self.on_progress:
                with suppress(OSError):  # a log on a full disk must not end this thread
                    report(total)
