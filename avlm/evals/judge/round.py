"""Works through the requests that have no verdict yet, several at a time."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

from anyio.from_thread import start_blocking_portal

from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.endpoint import Endpoint, NoQuotaError, OutageError
from avlm.evals.judge.ledger import Ledger
from avlm.evals.judge.verdict import Failure, Verdict
from avlm.progress import Progress

FAILURES_IN_A_ROW = 20  # after so many, the rest would fail too


class Round:
    """One pass over the missing verdicts. `requests` and `results` are by the ledger's keys."""

    def __init__(self, requests: dict[str, dict[str, Any]], ledger: Ledger) -> None:
        self._requests, self._ledger = requests, ledger
        self.results: dict[str, Verdict | Failure] = {key: found for key in requests if (found := ledger.get(key))}
        self.reused = len(self.results)
        self.has_verdicts = bool(self.results)
        self.stop_reason: str | None = None
        self.is_endpoint_down = False  # rather than failing on these rows alone
        self._streak = 0

    def ask_for_the_rest(self, config: JudgeConfig, api_key: str) -> None:
        """The event loop gets a thread of its own, so that Ctrl-C never lands in the middle of it."""
        with start_blocking_portal() as portal:
            portal.call(self._ask_side_by_side, config, api_key)

    def _missing(self) -> list[str]:
        """Gaps between verdicts failed before. They go last, or they could stop every rerun before it gets on."""
        keys = list(self._requests)
        reached = max((place for place, key in enumerate(keys) if key in self.results), default=0)
        return [key for key in keys[reached:] + keys[:reached] if key not in self.results]

    async def _ask_side_by_side(self, config: JudgeConfig, api_key: str) -> None:
        keys = self._missing()
        queue = iter(keys)
        with Progress("judging", len(self._requests), "answers", self.reused) as progress:
            try:
                async with aclosing(Endpoint(config, api_key)) as endpoint, asyncio.TaskGroup() as workers:
                    for _ in keys[: config.max_workers]:
                        workers.create_task(self._work(queue, endpoint, progress))
            except ExceptionGroup as errors:  # the command line knows errors by their kind, and a group has none
                first = errors.exceptions[0]
                raise first from first.__cause__

    async def _work(self, queue: Iterator[str], endpoint: Endpoint, progress: Progress) -> None:
        while not self.stop_reason and (key := next(queue, None)):
            try:
                result, is_outage = await endpoint.judge(self._requests[key]), False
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
            if isinstance(result, Verdict):
                self._ledger.save(key, result)
                self.has_verdicts, self._streak = True, 0
            elif is_outage or not self.has_verdicts:  # a judge that has worked fails on single rows for their own sake
                self._streak += 1
                if self._streak >= FAILURES_IN_A_ROW:
                    self.stop_reason = f"{FAILURES_IN_A_ROW} failures in a row"
                    self.is_endpoint_down |= is_outage
