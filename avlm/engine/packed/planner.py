"""Admission and memory: decides which tokens go into each forward pass, and where their state lives."""

import math
from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from avlm.engine.jobs import ClipJob, Request, Tokens, share_prefixes

EMPTY_STATE = -1  # as a source slot: start from zeros
# Any pass reads all the experts, which hides the arithmetic of a few thousand tokens. So when rows run out, even passes
# beat bursts of full ones with bare steps between. The budget settles where about one pass in six is short.
BUDGET_GROWTH, BUDGET_DECAY, LEAST_BUDGET_SHARE = 1.05, 0.8, 0.25
PASS_SIZES = 16


class RangePool:
    """First-fit allocation of contiguous ranges of the KV pool."""

    def __init__(self, size: int) -> None:
        self._free = [range(size)]  # sorted, and never adjacent

    def fits(self, length: int) -> bool:
        return any(len(gap) >= length for gap in self._free)

    def take(self, length: int, headroom: int = 0) -> range:
        """A range with at least `headroom` free places after it. The caller has checked `fits`."""
        place, gap = next((place, gap) for place, gap in enumerate(self._free) if len(gap) >= length + headroom)
        self._free[place : place + 1] = [gap[length:]] if len(gap) > length else []
        return gap[:length]

    def give_back(self, taken: range) -> None:
        if not taken:
            return
        first = last = bisect(self._free, taken.start, key=lambda gap: gap.start)
        start, stop = taken.start, taken.stop
        if first > 0 and self._free[first - 1].stop == start:
            first -= 1
            start = self._free[first].start
        if last < len(self._free) and self._free[last].start == stop:
            stop = self._free[last].stop
            last += 1
        self._free[first:last] = [range(start, stop)]


@dataclass(frozen=True)
class Capacity:
    """How much an engine holds at once."""

    rows: int  # answered at once
    kv_tokens: int  # over all prefixes and rows
    pass_tokens: int  # prompt tokens in one forward pass

    @property
    def slots(self) -> int:
        """Recurrent states: one a row, and one for the prefix that waits to be forked."""
        return self.rows + 1


@dataclass(eq=False)
class Prefix:
    """The tokens that some of a clip's rows share."""

    job: ClipJob
    tokens: Tokens
    waiting: deque[Request]  # not forked yet
    unfinished: int
    pictures: Sequence[slice] = ()
    is_last_of_clip: bool = False
    slot: int = EMPTY_STATE
    kv: range | None = None
    fed: int = 0


@dataclass(eq=False)
class Branch:
    """A row that was forked from its prefix, and is being answered."""

    request: Request
    prefix: Prefix
    slot: int
    kv: range
    fed: int = 0  # tokens after the prefix that went into a pass
    generated: list[int] = field(default_factory=list)

    @property
    def suffix(self) -> Tokens:
        return self.request.tokens[len(self.prefix.tokens) :]

    @property
    def sampled(self) -> int:
        """Tokens asked of the model so far. `generated` runs a pass behind."""
        return max(0, self.fed + len(self.prefix.tokens) - len(self.request.tokens) + 1)


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence, and where its state is read and written."""

    length: int
    source_slot: int
    slot: int
    shared_kv: range  # the prefix's keys, for a row
    kv_start: int  # the sequence's own keys begin here
    offset: int  # how many of those exist already


@dataclass
class Pass:
    """One forward pass. Suffixes may fork a prefix that ends in this same pass."""

    steps: list[tuple[Branch, Segment]] = field(default_factory=list)
    prefixes: list[tuple[Prefix, Segment]] = field(default_factory=list)
    suffixes: list[tuple[Branch, Segment]] = field(default_factory=list)
    sampled: list[Branch] = field(default_factory=list)  # the steps, then the suffixes that end here

    def __bool__(self) -> bool:
        return bool(self.steps or self.prefixes or self.suffixes)


class Planner:
    """The owner of slots and keys. Clips start strictly in order, so running rows free whatever the next waits for."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._budget_share = 1.0  # of `pass_tokens`
        self._slots = list(range(capacity.slots))
        self._kv = RangePool(capacity.kv_tokens)
        self._queue: deque[Prefix] = deque()
        self._rows: dict[Branch, None] = {}  # an ordered set, in which a clip's rows are neighbours

    @property
    def idle(self) -> bool:
        return not self._queue and not self._rows

    @property
    def has_waiting_rows(self) -> bool:
        return bool(self._queue)

    def holds(self, row: Branch) -> bool:
        return row in self._rows

    def add(self, job: ClipJob) -> None:
        for tokens, requests in share_prefixes(job.requests):
            self._queue.append(Prefix(job, tokens, deque(requests), len(requests), requests[0].pictures))
        if job.requests:
            self._queue[-1].is_last_of_clip = True

    def plan(self, admit: Callable[[], bool]) -> Pass:
        """The next pass. `admit` is called when there is room for another clip, and says whether it added one."""
        plan = Pass()
        budget = self._budget()
        for row in self._rows:
            if row.sampled == 0:
                budget -= self._extend(plan, row, budget)
            elif row.sampled < row.request.sampling.max_new_tokens:
                plan.steps.append((row, self._advance(row, 1)))

        forked: list[int] = []  # these slots are still read in this pass, so they are freed after it
        while budget > 0 and len(self._rows) < self._capacity.rows and self._slots and (self._queue or admit()):
            prefix = self._queue[0]
            if prefix.kv is None:
                if not self._open(prefix):
                    break
            elif prefix.fed < len(prefix.tokens):
                budget -= self._prefill(plan, prefix, budget)
            elif fork := self._fork(prefix):
                budget -= self._extend(plan, fork, budget)
                if not prefix.waiting:
                    forked.append(self._queue.popleft().slot)
            else:
                break
        if budget == 0:
            self._budget_share = min(1.0, self._budget_share * BUDGET_GROWTH)
        elif len(self._rows) == self._capacity.rows or not self._slots:
            self._budget_share = max(LEAST_BUDGET_SHARE, self._budget_share * BUDGET_DECAY)
        self._slots += forked
        plan.sampled = [row for row, _ in plan.steps] + [row for row, _ in plan.suffixes if row.sampled]
        return plan

    def _budget(self) -> int:
        """Prompt tokens for this pass. With the steps they make one of a few sizes, whose kernels are soon loaded."""
        size = math.ceil(math.ceil(self._budget_share * PASS_SIZES) / PASS_SIZES * self._capacity.pass_tokens)
        steps = sum(0 < row.sampled < row.request.sampling.max_new_tokens for row in self._rows)
        return max(size - steps, -(-size // 2))

    def release(self, row: Branch) -> None:
        del self._rows[row]
        self._slots.append(row.slot)
        self._kv.give_back(row.kv)
        row.prefix.unfinished -= 1
        if row.prefix.unfinished == 0 and row.prefix.kv is not None:
            self._kv.give_back(row.prefix.kv)

    def _open(self, prefix: Prefix) -> bool:
        # Room for the longest row beside the prefix, or the prefix could split the pool so that this row never fits.
        headroom = max(request.max_length for request in prefix.waiting) - len(prefix.tokens)
        if not self._kv.fits(len(prefix.tokens) + headroom):
            return False
        prefix.kv = self._kv.take(len(prefix.tokens), headroom)
        prefix.slot = self._slots.pop()
        return True

    def _prefill(self, plan: Pass, prefix: Prefix, budget: int) -> int:
        assert prefix.kv is not None
        length = min(budget, len(prefix.tokens) - prefix.fed)
        source = prefix.slot if prefix.fed else EMPTY_STATE
        plan.prefixes.append((prefix, Segment(length, source, prefix.slot, range(0), prefix.kv.start, prefix.fed)))
        prefix.fed += length
        return length

    def _fork(self, prefix: Prefix) -> Branch | None:
        length = prefix.waiting[0].max_length - len(prefix.tokens)
        if not self._kv.fits(length):
            return None
        row = Branch(prefix.waiting.popleft(), prefix, self._slots.pop(), self._kv.take(length))
        self._rows[row] = None
        return row

    def _extend(self, plan: Pass, row: Branch, budget: int) -> int:
        length = min(budget, len(row.suffix) - row.fed)
        plan.suffixes.append((row, self._advance(row, length)))
        return length

    def _advance(self, row: Branch, length: int) -> Segment:
        prefix = row.prefix
        assert prefix.kv is not None
        source = row.slot if row.fed else prefix.slot if len(prefix.tokens) else EMPTY_STATE
        segment = Segment(length, source, row.slot, prefix.kv, row.kv.start, row.fed)
        row.fed += length
        return segment
