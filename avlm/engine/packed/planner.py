"""Admission and memory: decides which tokens go into each forward pass, and where their state lives."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from avlm.engine.draft import Draft
from avlm.engine.jobs import ClipJob, Key, share_prefixes
from avlm.engine.packed.passes import EMPTY_STATE, Branch, Pass, Prefix, Segment
from avlm.engine.packed.pool import RangePool

# Any pass reads all the experts, which hides the arithmetic of a few thousand tokens. So when rows run out, even passes
# beat bursts of full ones with bare steps between. The budget settles where about one pass in six is short.
BUDGET_GROWTH, BUDGET_DECAY, LEAST_BUDGET_SHARE = 1.05, 0.8, 0.25
PASS_SIZES = 16
KV_GROWTH = 0.125  # a long row gets this share more keys at a time, so that it moves seldom
MOST_IDLE = 0.125  # of the rows, for a question's samples. Beyond that it is cheaper to read the question again
MOST_STALLED = 0.25  # if a larger share of the rows waits for keys, the youngest are evicted


@dataclass(frozen=True)
class Capacity:
    """How much an engine holds at once."""

    rows: int  # answered at once
    kv_tokens: int  # over all prefixes and rows
    pass_tokens: int  # prompt tokens in one forward pass
    kv_step: int = 256  # a row gets keys for this many more tokens at a time, or for all that it may still generate

    @property
    def slots(self) -> int:
        """Recurrent states: one a row, and one for the prefix that waits to be forked."""
        return self.rows + 1

    @property
    def spare_slot(self) -> int:
        """One more, which probes and padding write to, and nothing reads."""
        return self.slots


class Planner:
    """The owner of slots and keys. Clips start strictly in order, so running rows free whatever the next waits for."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._budget_share = 1.0  # of `pass_tokens`
        self._slots = list(range(capacity.slots))
        self._kv = RangePool(capacity.kv_tokens)
        self._queue: deque[Prefix] = deque()
        self._rows: dict[Branch, None] = {}  # an ordered set, oldest first, in which a clip's rows are neighbours

    @property
    def idle(self) -> bool:
        return not self._queue and not self._rows

    @property
    def has_waiting_rows(self) -> bool:
        return bool(self._queue)

    def holds(self, row: Branch) -> bool:
        return row in self._rows

    def drafts(self) -> dict[Key, Draft]:
        """Of all its rows, for another planner to go on from."""
        drafts = [*(row.draft for row in self._rows), *(draft for prefix in self._queue for draft in prefix.waiting)]
        return {draft.request.key: draft.resumable() for draft in drafts}

    def add(self, job: ClipJob, begun: Mapping[Key, Draft]) -> None:
        for tokens, requests in share_prefixes(job.requests):
            drafts = deque(begun.get(request.key) or Draft(request) for request in requests)
            self._queue.append(Prefix(job, tokens, drafts, requests[0].pictures))
        if job.requests:
            self._queue[-1].is_last_of_clip = True

    def release(self, row: Branch) -> None:
        del self._rows[row]
        self._slots.append(row.slot)
        self._kv.give_back(row.kv)
        row.prefix.running -= 1
        self._drop_if_unused(row.prefix)

    def plan(self, admit: Callable[[], bool]) -> Pass:
        """The next pass. `admit` is called when there is room for another clip, and says whether it added one."""
        plan = Pass()
        has_room = self._make_room(plan)
        reading = [row for row in self._rows if row.is_reading]
        for row in self._rows:
            if not row.is_reading and row.fed < len(row.kv):
                self._step(plan, row)
        budget = self._budget(len(plan.steps) + len(plan.probes))
        for row in reading:
            budget -= self._extend(plan, row, budget)
        self._start_rows(plan, budget, admit, has_room)
        return plan

    def _step(self, plan: Pass, row: Branch) -> None:
        if (token := row.next_probe) is not None:
            plan.probes.append((row, replace(self._segment(row, 1), slot=self._capacity.spare_slot)))
            plan.probe_tokens.append(token)
            row.probes += 1
        elif row.sampled < row.request.sampling.max_new_tokens and not row.draft.ending:
            plan.steps.append((row, self._segment(row, 1)))
            row.fed, row.probes = row.fed + 1, 0

    def _budget(self, steps: int) -> int:
        """Prompt tokens for this pass. With the steps they make one of a few sizes, whose kernels are soon loaded."""
        size = math.ceil(math.ceil(self._budget_share * PASS_SIZES) / PASS_SIZES * self._capacity.pass_tokens)
        return max(size - steps, -(-size // 2))

    def _start_rows(self, plan: Pass, budget: int, admit: Callable[[], bool], has_room: bool) -> None:
        forked: list[int] = []  # these slots are still read in this pass, so they are freed after it
        lacks_rows = False
        while True:
            if self._queue and not self._queue[0].waiting:
                forked.append(self._queue.popleft().slot)
            elif budget == 0 or not has_room or (lacks_rows := not self._free_rows()) or not (self._queue or admit()):
                break
            elif (prefix := self._queue[0]).kv is None:
                if not self._open(prefix):
                    break
            elif prefix.fed < len(prefix.tokens):
                budget -= self._prefill(plan, prefix, budget)
            elif lacks_rows := self._free_rows() < (samples := self._samples_at_head(prefix)):
                break
            elif row := self._fork(prefix, samples):
                budget -= self._extend(plan, row, budget)
            else:
                break
        if budget == 0:
            self._budget_share = min(1.0, self._budget_share * BUDGET_GROWTH)
        elif lacks_rows:
            self._budget_share = max(LEAST_BUDGET_SHARE, self._budget_share * BUDGET_DECAY)
        self._slots += forked

    def _free_rows(self) -> int:
        return min(self._capacity.rows - len(self._rows), len(self._slots))

    def _samples_at_head(self, prefix: Prefix) -> int:
        """How many free rows the next question waits for, so that its samples start from one pass over it."""
        first, most = prefix.waiting[0], math.ceil(MOST_IDLE * self._capacity.rows)
        others = islice(prefix.waiting, 1, most)
        return 1 + sum(1 for _ in takewhile(lambda other: _has_same_suffix(first, other), others))

    def _first_keys(self, draft: Draft, prefix: Prefix) -> int:
        wanted = min(draft.length + self._capacity.kv_step, draft.request.max_length, self._capacity.kv_tokens)
        return wanted - len(prefix.tokens)

    def _open(self, prefix: Prefix) -> bool:
        # Room for the longest row beside the prefix, or the prefix could split the pool so that this row never fits.
        headroom = max(self._first_keys(draft, prefix) for draft in prefix.waiting)
        if not self._kv.fits(len(prefix.tokens) + headroom):
            return False
        prefix.kv = self._kv.take(len(prefix.tokens), headroom)
        prefix.slot = self._slots.pop()
        return True

    def _drop_if_unused(self, prefix: Prefix) -> None:
        if prefix.kv is not None and not prefix.running and not prefix.waiting:
            self._kv.give_back(prefix.kv)

    def _prefill(self, plan: Pass, prefix: Prefix, budget: int) -> int:
        assert prefix.kv is not None
        length = min(budget, len(prefix.tokens) - prefix.fed)
        source = prefix.slot if prefix.fed else EMPTY_STATE
        plan.prefixes.append((prefix, Segment(length, source, prefix.slot, range(0), prefix.kv.start, prefix.fed)))
        prefix.fed += length
        return length

    def _fork(self, prefix: Prefix, samples: int = 1) -> Branch | None:
        length = self._first_keys(prefix.waiting[0], prefix)
        if (self._rows and self._kv.free < samples * length) or not self._kv.fits(length):
            return None
        row = Branch(prefix.waiting.popleft(), prefix, self._slots.pop(), self._kv.take(length))
        self._rows[row] = None
        prefix.running += 1
        return row

    def _extend(self, plan: Pass, row: Branch, budget: int) -> int:
        length = min(budget, len(row.suffix) - row.fed)
        plan.suffixes.append((row, self._segment(row, length)))
        row.fed += length
        if not row.is_reading:
            plan.started[row] = row
            self._fork_samples(plan, row)
        return length

    def _fork_samples(self, plan: Pass, row: Branch) -> None:
        """The question's other samples get this row's logits, and copies of its state."""
        waiting = row.prefix.waiting
        while waiting and _has_same_suffix(row.draft, waiting[0]) and self._free_rows():
            if not (sample := self._fork(row.prefix)):
                break
            sample.fed, plan.started[sample] = row.fed, row
            plan.forks.keys.append((row.kv.start, sample.kv.start, row.fed))
            plan.forks.slots.append((row.slot, sample.slot))

    def _segment(self, row: Branch, length: int) -> Segment:
        prefix = row.prefix
        assert prefix.kv is not None
        source = row.slot if row.fed else prefix.slot if len(prefix.tokens) else EMPTY_STATE
        return Segment(length, source, row.slot, prefix.kv, row.kv.start, row.fed, row.backlog)

    def _make_room(self, plan: Pass) -> bool:
        """Gives more keys to the rows that have used theirs up. Whether that went without waiting or evicting."""
        full = {row: row.kv.start for row in self._rows if row.fed == len(row.kv) < self._most_keys(row)}
        stalled = [row for row in full if not self._grow(row)]
        has_room = not stalled
        while len(stalled) > MOST_STALLED * len(self._rows):
            self._evict(next(reversed(self._rows)))
            stalled = [row for row in stalled if self.holds(row) and not self._grow(row)]
        moved = [row for row, start in full.items() if row.kv.start != start and self.holds(row)]
        plan.moves.keys = [(full[row], row.kv.start, row.fed) for row in moved]
        return has_room

    def _most_keys(self, row: Branch) -> int:
        return min(row.most_keys, self._capacity.kv_tokens - len(row.prefix.tokens))

    def _grow(self, row: Branch) -> bool:
        length = row.fed + max(self._capacity.kv_step, int(KV_GROWTH * row.fed))
        row.kv = self._kv.grown(row.kv, min(length, self._most_keys(row))) or row.kv
        return row.fed < len(row.kv)

    def _evict(self, row: Branch) -> None:
        """The row will be computed again, from its prefix on. A token that is on its way to the host is drawn again."""
        if self._queue and self._queue[0].kv is not None:  # only the first in the queue may hold memory
            opened = self._queue.popleft()
            self._slots.append(opened.slot)
            while opened.waiting:
                self._requeue(opened.waiting.pop(), opened)
            self._drop_if_unused(opened)
        self.release(row)
        self._requeue(row.draft.resumable(), row.prefix)

    def _requeue(self, draft: Draft, old: Prefix) -> None:
        if not self._queue or self._queue[0].tokens is not old.tokens:
            self._queue.appendleft(Prefix(old.job, old.tokens, deque(), old.pictures, is_last_of_clip=True))
        self._queue[0].waiting.appendleft(draft)


def _has_same_suffix(one: Draft, other: Draft) -> bool:
    return one.request.tokens is other.request.tokens and not one.tokens and not other.tokens
