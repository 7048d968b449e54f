"""Continuous batching over a runner that takes packed tokens: pipelining, stopping, and recovery from errors."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

import torch

from avlm.console import warn
from avlm.engine.devices import host_kept_free, room_kept_for_the_driver
from avlm.engine.draft import Draft
from avlm.engine.jobs import ClipJob, Feed, Key, Outcome, cause_of
from avlm.engine.packed.passes import Pass
from avlm.engine.packed.planner import Capacity, Planner
from avlm.engine.packed.runner import PackedRunner, Results

MIN_PASS_TOKENS = 512


class Scheduler:
    """The engine that answers many clips at once."""

    def __init__(self, runner: PackedRunner) -> None:
        self._runner = runner
        self._unanswered: dict[Key, ClipJob] = {}  # for every request that the planner was given
        self._retries: deque[tuple[ClipJob, Capacity]] = deque()  # an error may be theirs, so each runs alone
        self._interrupted: deque[tuple[ClipJob, dict[Key, Draft]]] = deque()  # the others, which go on together
        self._running_alone = False
        self._ready: deque[Outcome] = deque()
        self.capacity = capacity = runner.capacity  # for clips that run together
        self._batch_was_too_large = False  # memory ran out, and no clip has run out of it alone
        self.description = f"fast: up to {capacity.rows} rows and {capacity.kv_tokens:,} cached tokens at once"

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        self._runner.read_weights()  # they may be another run's since the last call
        with host_kept_free(self._runner.device), room_kept_for_the_driver(self._runner.device):
            yield from self._answer(feed)

    def _answer(self, feed: Feed) -> Iterator[Outcome]:
        for left_by_a_broken_turn in (self._unanswered, self._retries, self._interrupted, self._ready):
            left_by_a_broken_turn.clear()
        planner = Planner(self._runner.capacity)
        in_flight: tuple[Pass, Results] | None = None
        while True:
            if planner.idle and in_flight is None:
                job, begun = self._next_start(feed)
                planner = Planner(self._runner.capacity)
                if not self._admit(planner, job, begun):
                    return
            plan = planner.plan(lambda: self._join_clip(planner, feed))  # noqa: B023
            failure = None
            try:
                # The next pass is queued before the last one's tokens are read, so the GPU never waits for the host.
                # The price is one wasted step for each row that has just stopped.
                launched = (plan, self._runner.launch(plan)) if plan else None
            except Exception as error:
                launched, failure = None, (cause_of(error), isinstance(error, torch.OutOfMemoryError))
            if in_flight:
                self._collect(planner, *in_flight)
            in_flight = launched
            if failure:
                self._recover(planner, plan, *failure)
                planner = Planner(self._runner.capacity)
            while self._ready:
                yield self._ready.popleft()

    def _next_start(self, feed: Feed) -> tuple[ClipJob | None, dict[Key, Draft]]:
        self._running_alone = bool(self._retries)
        if not self._retries and self._batch_was_too_large:
            self.capacity = _halved(self.capacity)
            self._batch_was_too_large = False
            warn(f"ran out of memory, so a pass now takes at most {self.capacity.pass_tokens} prompt tokens")
        if self._retries:
            job, self._runner.capacity = self._retries.popleft()
            return job, {}
        self._runner.capacity = self.capacity
        return self._take(feed, wait=True)

    def _take(self, feed: Feed, wait: bool) -> tuple[ClipJob | None, dict[Key, Draft]]:
        return self._interrupted.popleft() if self._interrupted else (feed.take(wait), {})

    def _join_clip(self, planner: Planner, feed: Feed) -> bool:
        while not self._running_alone and self._admit(planner, *self._take(feed, wait=False)):
            if planner.has_waiting_rows:
                return True
        return False

    def _admit(self, planner: Planner, job: ClipJob | None, begun: dict[Key, Draft]) -> bool:
        if job is None:
            return False
        fitting = []
        for request in job.requests:
            if reason := self._why_too_long(len(request.tokens) + 1, "use fewer frames"):
                self._ready.append(Outcome(request.key, error=reason))
            else:
                fitting.append(request)
        job = replace(job, requests=fitting)
        self._unanswered.update((request.key, job) for request in fitting)
        planner.add(job, begun)
        return True

    def _why_too_long(self, tokens: int, mend: str) -> str | None:
        if tokens <= (limit := self._runner.capacity.kv_tokens):
            return None
        return f"prompt and answer need {tokens:,} tokens or more, and free memory holds {limit:,}; {mend}"

    def _collect(self, planner: Planner, plan: Pass, results: Results) -> None:
        tokens, readings = results()
        for row, token in zip_longest(plan.with_logits, tokens):
            if not planner.holds(row):
                continue
            draft = row.draft
            if token is not None:
                draft.add(token)
            if row in readings:
                draft.read(readings[row])
            outcome = draft.outcome
            if not outcome and (reason := self._why_too_long(draft.length, "use fewer frames or new tokens")):
                outcome = Outcome(row.request.key, error=reason)
            if outcome:
                self._finish(outcome)
                planner.release(row)

    def _finish(self, outcome: Outcome) -> None:
        del self._unanswered[outcome.key]
        self._ready.append(outcome)

    def _recover(self, planner: Planner, plan: Pass, reason: str, out_of_memory: bool) -> None:
        """A pass that failed midway has spoilt the state of all its rows, so they are computed again or fail."""
        jobs, capacity = dict.fromkeys(self._unanswered.values()), self._runner.capacity
        if out_of_memory:
            self._batch_was_too_large = len(jobs) > 1
        if self._running_alone:
            if not out_of_memory or _halved(capacity) == capacity:
                for key in list(self._unanswered):
                    self._finish(Outcome(key, error=reason))
                return
            capacity = _halved(capacity)  # for this clip only
        # Steps are alike for all clips, so the cause is likely one whose prompt was in the pass.
        suspects = {prefix.job for prefix, _ in plan.prefixes} | {row.prefix.job for row, _ in plan.suffixes}
        drafts = planner.drafts()
        for job in jobs:
            left = replace(job, requests=[request for request in job.requests if request.key in self._unanswered])
            if job in suspects or not suspects:
                self._retries.append((left, capacity))
            else:
                self._interrupted.append((left, drafts))
        self._unanswered.clear()


def _halved(capacity: Capacity) -> Capacity:
    smaller = capacity.pass_tokens // 2
    return replace(capacity, pass_tokens=smaller) if smaller >= MIN_PASS_TOKENS else capacity
