"""What goes into an engine and what comes out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
import numpy.typing as npt
import torch

Tokens = npt.NDArray[np.int64]
FinishReason = Literal["stop", "length"]
# Called with a row's index and its logits at every generated step, before any penalty.
LogitsObserver = Callable[[int, torch.Tensor], None]

NON_FINITE = "the model's logits are not finite (NaN or infinity); check the weights and the dtype"


@dataclass(frozen=True)
class Decoding:
    """Greedy decoding, with transformers' meaning of each option."""

    max_new_tokens: int
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0


@dataclass(frozen=True, eq=False)
class Request:
    """One row's whole prompt."""

    index: int
    tokens: Tokens
    media_end: int  # no media placeholder lies at or after this position
    is_complete: Callable[[Sequence[int]], bool]  # whether the tokens generated so far end the answer
    token_inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)  # other model inputs with one entry a token
    script: Sequence[int] = ()  # the answer begins with these, whatever the logits say, so that engines stay comparable


@dataclass(frozen=True, eq=False)
class ClipJob:
    """All the questions about one clip, and the clip's tensors by the names that its model takes."""

    requests: Sequence[Request]
    media: Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Outcome:
    """A row's generated tokens, or the reason why there are none."""

    index: int
    tokens: Sequence[int] = ()
    finish_reason: FinishReason | None = None
    error: str | None = None


class Feed(Protocol):
    def take(self, wait: bool) -> ClipJob | None:
        """The next clip. None means that none is ready or, when waiting, that none is left.

        An engine waits only when it has yielded the outcomes of all the requests that it took.
        """


class ListFeed:
    def __init__(self, jobs: Iterable[ClipJob]) -> None:
        self._jobs = list(jobs)

    def take(self, wait: bool) -> ClipJob | None:
        return self._jobs.pop(0) if self._jobs else None


class Engine(Protocol):
    description: str

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        """Yields exactly one outcome for each request taken from the feed, in any order."""


def finish_reason(request: Request, generated: Sequence[int], decoding: Decoding) -> FinishReason | None:
    if request.is_complete(generated):
        return "stop"
    return "length" if len(generated) >= decoding.max_new_tokens else None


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
