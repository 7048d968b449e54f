"""One row at a time. A replica's first rank names each call, and all its ranks make it, so they stay in step."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from avlm.engine.devices import breaks_the_device, inference
from avlm.engine.jobs import NON_FINITE, Decoding, Feed, LogitsObserver, Outcome, Request, finish_reason
from avlm.engine.replica import Replica
from avlm.engine.sampler import NO_TOKEN, Sampler
from avlm.errors import RowError, describe


class Runner(Protocol):
    def encode(self, media: Mapping[str, torch.Tensor]) -> dict[int, int]:
        """Keeps a clip's embeddings for the prompts that follow. Returns their number for each placeholder token."""

    def prefill(self, prompt: torch.Tensor, max_new_tokens: int) -> torch.Tensor:
        """Begins a row, and returns the logits of its first token."""

    def step(self, token: int) -> torch.Tensor:
        """The logits of the token after this one."""


class MegatronEngine:
    description = "megatron: one row at a time, with cached decoding"

    def __init__(
        self, runner: Runner, replica: Replica, decoding: Decoding, observer: LogitsObserver | None = None
    ) -> None:
        self._runner, self._replica, self._decoding, self._observer = runner, replica, decoding, observer

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        while job := feed.take(wait=True):
            embeddings = None
            for request in job.requests:
                try:
                    if embeddings is None:
                        embeddings = self._call("encode", job.media)
                    outcome = self._generate(request, embeddings)
                except Exception as error:
                    if breaks_the_device(error):
                        raise
                    outcome = Outcome(request.index, error=describe(error))
                yield outcome

    def _generate(self, request: Request, embeddings: Mapping[int, int]) -> Outcome:
        for placeholder, count in embeddings.items():  # here, as an error within a call crashes a split replica
            if count != (places := int((request.tokens == placeholder).sum())):
                raise RowError(f"Megatron's encoders gave {count} embeddings for {places} placeholder tokens")
        logits = self._call("prefill", torch.from_numpy(request.tokens), self._decoding.max_new_tokens)
        sampler, slot = Sampler(self._decoding, 1, logits.device), logits.new_zeros(1, dtype=torch.int64)
        sampler.begin(0, request)
        generated: list[int] = []
        while True:
            if self._observer:
                self._observer(request.index, logits)
            generated.append(int(sampler.pick(logits[None], slot)))
            if generated[-1] == NO_TOKEN:
                raise RowError(NON_FINITE)
            if reason := finish_reason(request, generated, self._decoding):
                return Outcome(request.index, generated, reason)
            logits = self._call("step", generated[-1])

    @inference()
    def _call(self, method: str, *arguments: object) -> Any:
        with self._replica.telling((method, arguments)):
            return getattr(self._runner, method)(*arguments)


@inference()
def follow(runner: Runner, replica: Replica) -> None:
    """Makes the calls of the replica's first rank, until that has no more."""
    with replica.in_pass():
        for method, arguments in replica.messages():
            getattr(runner, method)(*arguments)
