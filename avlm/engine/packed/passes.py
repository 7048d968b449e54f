"""What the planner tells the runner: the sequences in a forward pass, and where their state lives."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from avlm.engine.draft import Draft
from avlm.engine.jobs import ClipJob, Tokens
from avlm.engine.kernels.arguments import MOST_BACKLOG

EMPTY_STATE = -1  # as a source slot: start from zeros


@dataclass(eq=False)
class Prefix:
    """The tokens that some of a clip's rows share."""

    job: ClipJob
    tokens: Tokens
    waiting: deque[Draft]  # not forked yet
    pictures: Sequence[slice] = ()
    is_last_of_clip: bool = False
    running: int = 0
    slot: int = EMPTY_STATE
    kv: range | None = None
    fed: int = 0


class Branch:
    """A row that was forked from its prefix, and is being answered."""

    def __init__(self, draft: Draft, prefix: Prefix, slot: int, kv: range) -> None:
        self.draft, self.request, self.prefix, self.slot, self.kv = draft, draft.request, prefix, slot, kv
        question = self.request.tokens[len(prefix.tokens) :]
        # A row that was evicted reads its answer so far as part of its prompt.
        self.suffix: Tokens = np.append(question, draft.tokens) if draft.tokens else question
        self.fed = 0  # tokens after the prefix that went into a pass
        self.probes = 0  # since the last of them
        self.most_keys = len(question) + self.request.sampling.max_new_tokens
        self._question_length = len(question)

    @property
    def is_reading(self) -> bool:
        return self.fed < len(self.suffix)

    @property
    def backlog(self) -> int:
        """Its steps since its state was last written."""
        return max(0, self.fed - len(self.suffix)) % (MOST_BACKLOG + 1)

    @property
    def sampled(self) -> int:
        """Once it has read its suffix: the tokens asked of the model so far. Its draft runs a pass behind."""
        return self.fed - self._question_length + 1

    @property
    def next_probe(self) -> int | None:
        """If the answer may begin with the last token that was asked for. The host can't know yet whether it does."""
        choices = self.request.choices
        if choices and self.draft.start == self.sampled - 1 and self.probes < len(choices.brackets):
            return choices.brackets[self.probes]
        return None


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence, and where its state is read and written."""

    length: int
    source_slot: int
    slot: int
    shared_kv: range  # the prefix's keys, for a row
    kv_start: int  # the sequence's own keys begin here
    offset: int  # how many of those exist already
    backlog: int = 0  # how many of those the source slot's state lacks


@dataclass
class Copies:
    """State that goes to other places. Keys' sources and targets may overlap, and slots' never do."""

    keys: list[tuple[int, int, int]] = field(default_factory=list)  # source, target and length
    slots: list[tuple[int, int]] = field(default_factory=list)  # source and target


@dataclass
class Pass:
    """One forward pass. Suffixes may fork a prefix that ends in this same pass."""

    moves: Copies = field(default_factory=Copies)  # before it, for rows that have outgrown their keys' range
    steps: list[tuple[Branch, Segment]] = field(default_factory=list)
    probes: list[tuple[Branch, Segment]] = field(default_factory=list)  # steps that leave the row's state as it was
    probe_tokens: list[int] = field(default_factory=list)
    prefixes: list[tuple[Prefix, Segment]] = field(default_factory=list)
    suffixes: list[tuple[Branch, Segment]] = field(default_factory=list)
    # The rows whose suffixes end here, each with the row that read it. A question's other samples didn't.
    started: dict[Branch, Branch] = field(default_factory=dict)
    forks: Copies = field(default_factory=Copies)  # after it, for those samples

    def __bool__(self) -> bool:
        return bool(self.steps or self.probes or self.prefixes or self.suffixes)

    @property
    def sampled(self) -> list[Branch]:
        """The rows that get a token."""
        return [*(row for row, _ in self.steps), *self.started]

    @property
    def with_logits(self) -> list[Branch]:
        return [*self.sampled, *(row for row, _ in self.probes)]
