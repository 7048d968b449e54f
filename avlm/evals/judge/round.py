"""Works through the requests that have no reply yet, several at a time."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any, Generic

from anyio.from_thread import start_blocking_portal

from avlm.evals.judge.endpoint import Endpoint, NoQuotaError, OutageError
from avlm.evals.judge.ledger import Ledger
from avlm.evals.judge.task import Reply, Task
from avlm.evals.judge.verdict import Failure
from avlm.progress import Progress

FAILURES_IN_A_ROW = 20  # after so many, the rest would fail too


class Round(Generic[Reply]):
    """One pass over the missing replies. `requests` and `results` are by the ledger's keys."""

    def __init__(self, requests: dict[str, dict[str, Any]], ledger: Ledger[Reply]) -> None:
        self._requests, self._ledger = requests, ledger
        self.results: dict[str, Reply | Failure] = {key: found for key in requests if (found := ledger.get(key))}
        self.reused = len(self.results)
        self.has_replies = bool(self.results)
        self.stop_reason: str | None = None
        self.is_endpoint_down = False  # rather than failing on these rows alone
        self._streak = 0

    def ask_for_the_rest(self, task: Task[Reply], api_key: str) -> None:
        """The event loop gets a thread of its own, so that Ctrl-C never lands in the middle of it."""
        with start_blocking_portal() as portal:
            portal.call(self._ask_side_by_side, task, api_key)

    def _missing(self) -> list[str]:
        """Gaps between replies failed before. They go last, or they could stop every rerun before it gets on."""
        keys = list(self._requests)
        reached = max((place for place, key in enumerate(keys) if key in self.results), default=0)
        return [key for key in keys[reached:] + keys[:reached] if key not in self.results]

    async def _ask_side_by_side(self, task: Task[Reply], api_key: str) -> None:
        keys = self._missing()
        queue = iter(keys)
        with Progress(task.action, len(self._requests), task.unit, self.reused) as progress:
            try:
                async with aclosing(Endpoint(task, api_key)) as endpoint, asyncio.TaskGroup() as workers:
                    for _ in keys[: task.config.max_workers]:
                        workers.create_task(self._work(queue, endpoint, progress))
            except ExceptionGroup as errors:  # the command line knows errors by their kind, and a group has none
                first = errors.exceptions[0]
                raise first from first.__cause__

    async def _work(self, queue: Iterator[str], endpoint: Endpoint[Reply], progress: Progress) -> None:
        while not self.stop_reason and (key := next(queue, None)):
            try:
                result, is_outage = await endpoint.ask(self._requests[key]), False
            except NoQuotaError as error:
                self.stop_reason, self.is_endpoint_down = str(error), True
                return
            except OutageError as error:
                result, is_outage = error.failure, True
                if error.wait >= endpoint.config.per_entry_timeout_seconds:
                    self.stop_reason = "the endpoint asks for a longer wait than per_entry_timeout_seconds"
                    self.is_endpoint_down = True
            self.results[key] = result
            progress.advance()
            if not isinstance(result, Failure):
                self._ledger.save(key, result)
                self.has_replies, self._streak = True, 0
            elif is_outage or not self.has_replies:  # a judge that has worked fails on single rows for their own sake
                self._streak += 1
                if self._streak >= FAILURES_IN_A_ROW:
                    self.stop_reason = f"{FAILURES_IN_A_ROW} failures in a row"
                    self.is_endpoint_down |= is_outage
