"""What goes into an engine and what comes out."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
import numpy.typing as npt
import torch

from avlm.engine.choices import Choices
from avlm.engine.host_copy import HostCopy
from avlm.errors import describe

Tokens = npt.NDArray[np.int64]
FinishReason = Literal["stop", "length"]
Key = Hashable  # names a request. An engine only hands it back
# Called with a request's key and its logits at every generated step, before any penalty.
LogitsObserver = Callable[[Key, torch.Tensor], None]

NO_TOKEN = -1  # chosen where the logits are not finite
NON_FINITE = "the model's logits are not finite (NaN or infinity); check the weights and the dtype"


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are chosen, with transformers' meaning of each option."""

    max_new_tokens: int
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Thought:
    """The tokens between which a model thinks, and how long it may."""

    opener: int
    closer: int
    is_open: bool  # at the prompt's end
    limit: int = 0  # if it is open and this is above 0, it is shut after so many tokens
    closing: Sequence[int] = ()  # the tokens that shut it, `closer` first

    def shutting_token(self, step: int) -> int | None:
        """What the step must give, unless the thought ended within its limit."""
        return self.closing[step - self.limit] if 0 < self.limit <= step < self.limit + len(self.closing) else None


@dataclass(frozen=True, eq=False)
class Request:
    """One whole prompt, and how to answer it. A row's samples are neighbours, with the very same `tokens`."""

    key: Key
    tokens: Tokens
    media_end: int  # no media placeholder lies at or after this position
    sampling: Sampling
    is_complete: Callable[[Sequence[int]], bool]  # whether the tokens generated so far end the answer
    token_inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)  # other model inputs with one entry a token
    script: Sequence[int] = ()  # the answer begins with these, whatever the logits say, so that engines stay comparable
    pictures: Sequence[slice] = ()  # for each video or image, from its first placeholder to its last
    positions: torch.Tensor | None = None  # `position_ids` of the prompt, if the model doesn't simply count its tokens
    thought: Thought | None = None  # None if the model has no tokens for one
    choices: Choices | None = None  # their probabilities are read where the answer begins
    row: int = 0
    sample: int = 0

    @cached_property
    def random_stream(self) -> int:
        """64 bits, from which the random numbers of all its steps follow."""
        name = f"{self.sampling.seed} {self.row} {self.sample}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())

    @property
    def max_length(self) -> int:
        """Of the prompt and its answer together."""
        return len(self.tokens) + self.sampling.max_new_tokens

    def outcome_after(self, generated: Sequence[int]) -> "Outcome | None":
        """None while the answer goes on."""
        if generated[-1] == NO_TOKEN:
            return Outcome(self.key, error=NON_FINITE)
        if self.is_complete(generated):
            return Outcome(self.key, generated, "stop")
        return Outcome(self.key, generated, "length") if len(generated) >= self.sampling.max_new_tokens else None


class Features:
    """A box for what the towers make of one clip, in host memory. It is true once it is filled."""

    def __init__(self) -> None:
        self._kept: HostCopy | None = None

    def __bool__(self) -> bool:
        return self._kept is not None

    @property
    def nbytes(self) -> int:
        return self._kept.nbytes if self._kept else 0

    def fill(self, embeddings: torch.Tensor) -> None:
        self._kept = HostCopy(embeddings, for_gpu=embeddings.is_cuda)

    def to(self, device: torch.device) -> torch.Tensor:
        assert self._kept is not None, "the box is empty"
        return self._kept.to(device)


@dataclass(frozen=True, eq=False)
class ClipJob:
    """All the questions about one clip, and the clip's tensors by the names that its model takes."""

    requests: Sequence[Request]
    media: Mapping[str, torch.Tensor]
    features: Features | None = None  # the packed engine fills an empty box, and takes a full one in place of `media`


@dataclass(frozen=True)
class Outcome:
    """A request's generated tokens, or the reason why there are none."""

    key: Key
    tokens: Sequence[int] = ()
    finish_reason: FinishReason | None = None
    error: str | None = None
    choice_logprobs: Mapping[str, float] | None = None  # by letter; None if not asked for, or if no answer began


class Feed(Protocol):
    """Where an engine gets its clips."""

    def take(self, wait: bool) -> ClipJob | None:
        """The next clip. None means that none is ready or, when waiting, that none is left.

        An engine waits only when it has yielded the outcomes of all the requests that it took.
        """


class ListFeed:
    """A feed of clips that are all ready."""

    def __init__(self, jobs: Iterable[ClipJob]) -> None:
        self._jobs = list(jobs)

    def take(self, wait: bool) -> ClipJob | None:
        return self._jobs.pop(0) if self._jobs else None


class Engine(Protocol):
    """A model that answers requests."""

    description: str

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        """Yields exactly one outcome for each request taken from the feed, in any order.

        Each call is a turn: it runs the model as that is when the call begins, and keeps nothing of an earlier one.
        """


def cause_of(error: Exception) -> str:
    """Why a request failed. A CUDA fault is raised again: every later call would fail too, so the process must end."""
    if isinstance(error, torch.AcceleratorError) or "Triton Error [CUDA]" in str(error):
        raise error
    return describe(error)


def answer_singly(feed: Feed, generate: Callable[[Request, ClipJob], Outcome]) -> Iterator[Outcome]:
    """`Engine.answer` for an engine that takes one request at a time."""
    while job := feed.take(wait=True):
        for request in job.requests:
            try:
                outcome = generate(request, job)
            except Exception as error:
                outcome = Outcome(request.key, error=cause_of(error))
            yield outcome


def share_prefixes(requests: Sequence[Request]) -> list[tuple[Tokens, list[Request]]]:
    """Groups a clip's rows under their longest common token prefix.

    Rows that differ before the end of the media (another system turn, say) form separate groups, so a prefix always
    holds all of the media. Every row keeps at least one token of its own, which gives its first logits.
    """
    groups: dict[bytes, list[Request]] = {}
    for request in requests:
        groups.setdefault(request.tokens[: request.media_end].tobytes(), []).append(request)
    return [(_common_prefix(group), group) for group in groups.values()]


def _common_prefix(requests: Sequence[Request]) -> Tokens:
    prefix = requests[0].tokens[: min(len(request.tokens) for request in requests) - 1]
    for request in requests[1:]:
        differences = np.flatnonzero(prefix != request.tokens[: len(prefix)])
        if len(differences):
            prefix = prefix[: differences[0]]
    return prefix
