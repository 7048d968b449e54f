"""Continuous batching over a runner that takes packed tokens: pipelining, stopping, and recovery from errors."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch

from avlm.console import warn
from avlm.engine.devices import Download, breaks_the_device
from avlm.engine.jobs import NON_FINITE, ClipJob, Decoding, Feed, Outcome, finish_reason
from avlm.engine.packed.planner import Capacity, Plan, Planner
from avlm.engine.sampler import NO_TOKEN
from avlm.errors import describe

MIN_PASS_TOKENS = 512
MAX_MEDIA_BYTES = (
    6 << 30
)  # of host memory: a clip's frames are kept until its last row ends, in case it must start again


class PackedRunner(Protocol):
    capacity: Capacity

    def launch(self, plan: Plan) -> Download:
        """Queues one forward pass without waiting for it. The download holds a token for each of `plan.sampled`."""


class Scheduler:
    def __init__(self, runner: PackedRunner, decoding: Decoding) -> None:
        self._runner = runner
        self._decoding = decoding
        self._unanswered: dict[int, ClipJob] = {}  # by row index, for every row that the planner was given
        self._suspects: deque[tuple[ClipJob, Capacity]] = deque()  # in flight at an error; each now runs alone
        self._running_alone = False
        self._ready: deque[Outcome] = deque()
        self._usual_capacity = capacity = runner.capacity
        self._company_is_to_blame = False  # for running out of memory, unless one suspect does so alone
        self.description = f"fast: up to {capacity.rows} rows and {capacity.kv_tokens:,} cached tokens at once"

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        planner = self._new_planner()
        in_flight: tuple[Plan, Download] | None = None
        while True:
            if planner.idle and in_flight is None:
                job = self._next_start(feed)
                planner = self._new_planner()
                if not self._admit(planner, job):
                    return
            plan = planner.plan(lambda: self._join_clip(planner, feed))  # noqa: B023
            failure = None
            try:
                # The next pass is queued before the last one's tokens are read, so the GPU never waits for the host.
                # The price is one wasted step for each row that has just stopped.
                launched = (plan, self._runner.launch(plan)) if plan else None
            except Exception as error:
                if breaks_the_device(error):
                    raise
                launched, failure = None, (describe(error), isinstance(error, torch.OutOfMemoryError))
            if in_flight:
                self._collect(planner, *in_flight)
            in_flight = launched
            if failure:
                self._recover(*failure)
                planner = self._new_planner()
            yield from self._drain()

    def _new_planner(self) -> Planner:
        return Planner(self._runner.capacity, self._decoding.max_new_tokens)

    def _drain(self) -> Iterator[Outcome]:
        while self._ready:
            yield self._ready.popleft()

    def _next_start(self, feed: Feed) -> ClipJob | None:
        self._running_alone = bool(self._suspects)
        if not self._suspects and self._company_is_to_blame:
            self._usual_capacity = _halved(self._usual_capacity)
            self._company_is_to_blame = False
            warn(f"ran out of memory, so a pass now takes at most {self._usual_capacity.pass_tokens} prompt tokens")
        job, capacity = self._suspects.popleft() if self._suspects else (feed.take(wait=True), self._usual_capacity)
        self._runner.capacity = capacity
        return job

    def _join_clip(self, planner: Planner, feed: Feed) -> bool:
        held = sum(tensor.nbytes for job in set(self._unanswered.values()) for tensor in job.media.values())
        while not self._running_alone and held < MAX_MEDIA_BYTES and self._admit(planner, feed.take(wait=False)):
            if planner.has_waiting_rows:
                return True
        return False

    def _admit(self, planner: Planner, job: ClipJob | None) -> bool:
        if job is None:
            return False
        limit = self._runner.capacity.kv_tokens
        fitting = []
        for request in job.requests:
            needed = len(request.tokens) + self._decoding.max_new_tokens
            if needed <= limit:
                fitting.append(request)
            else:
                reason = f"prompt and answer need {needed:,} tokens, and free memory holds {limit:,}; use fewer frames"
                self._ready.append(Outcome(request.index, error=reason))
        job = replace(job, requests=fitting)
        self._unanswered.update((request.index, job) for request in fitting)
        planner.add(job)
        return True

    def _collect(self, planner: Planner, plan: Plan, download: Download) -> None:
        for row, token in zip(plan.sampled, download.wait(), strict=True):
            if not planner.holds(row):
                continue
            row.generated.append(token)
            if token == NO_TOKEN:
                self._finish(Outcome(row.request.index, error=NON_FINITE))
            elif reason := finish_reason(row.request, row.generated, self._decoding):
                self._finish(Outcome(row.request.index, row.generated, reason))
            else:
                continue
            planner.release(row)

    def _finish(self, outcome: Outcome) -> None:
        del self._unanswered[outcome.index]
        self._ready.append(outcome)

    def _recover(self, reason: str, out_of_memory: bool) -> None:
        """A pass that failed midway has spoilt the state of all its rows, so they start again or fail."""
        jobs, capacity = dict.fromkeys(self._unanswered.values()), self._runner.capacity
        if out_of_memory:
            self._company_is_to_blame = len(jobs) > 1
        if self._running_alone:
            if not out_of_memory or _halved(capacity) == capacity:
                for index in list(self._unanswered):
                    self._finish(Outcome(index, error=reason))
                return
            capacity = _halved(capacity)  # for this clip only
        for job in jobs:
            left = [request for request in job.requests if request.index in self._unanswered]
            self._suspects.append((replace(job, requests=left), capacity))
        self._unanswered.clear()


def _halved(capacity: Capacity) -> Capacity:
    smaller = capacity.pass_tokens // 2
    return replace(capacity, pass_tokens=smaller) if smaller >= MIN_PASS_TOKENS else capacity
