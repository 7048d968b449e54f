"""One row at a time. A replica's first rank names each call, and all its ranks make it, so they stay in step."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from avlm.engine.devices import inference
from avlm.engine.draft import Draft
from avlm.engine.jobs import ClipJob, Feed, LogitsObserver, Outcome, Request, answer_singly
from avlm.engine.replica import Replica
from avlm.engine.sampler import Sampler
from avlm.errors import RowError

if TYPE_CHECKING:  # it imports Megatron
    from avlm.families.omni.bridge.runner import OmniRunner


class MegatronEngine:
    """The engine that runs Megatron's own model."""

    description = "megatron: one row at a time, with cached decoding"

    def __init__(self, runner: "OmniRunner", replica: Replica, observer: LogitsObserver | None = None) -> None:
        self._runner, self._replica, self._observer = runner, replica, observer
        self._encoded: ClipJob | None = None  # the clip whose embeddings the runner holds

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        self._encoded = None
        return answer_singly(feed, self._generate)

    def _generate(self, request: Request, job: ClipJob) -> Outcome:
        if job is not self._encoded:
            self._encoded = None
            self._counts, self._encoded = self._call("encode", job.media), job
        for placeholder, count in self._counts.items():  # here, as an error within a call crashes a split replica
            if count != (places := int((request.tokens == placeholder).sum())):
                raise RowError(f"Megatron's encoders gave {count} embeddings for {places} placeholder tokens")
        logits = self._call("prefill", torch.from_numpy(request.tokens), request.sampling.max_new_tokens)
        sampler, draft = Sampler(1, logits.device), Draft(request)
        sampler.begin(0, request)
        while True:
            if self._observer:
                self._observer(request.key, logits)
            had_begun = draft.has_begun
            draft.add(int(sampler.pick(logits[None], [0])))
            if not had_begun:  # later logits would pass for the probes', which come last
                draft.read_logits(logits)
            if draft.ending:
                break
            logits = self._call("step", draft.tokens[-1])
        for bracket in request.choices.brackets if request.choices and draft.awaits_readings else ():
            probe = np.append(request.tokens, [*draft.tokens[: draft.start], bracket])  # Megatron's state can't fork
            draft.read_logits(self._call("prefill", torch.from_numpy(probe), 1))
        outcome = draft.outcome
        assert outcome
        return outcome

    @inference()
    def _call(self, method: str, *arguments: object) -> Any:
        with self._replica.telling((method, arguments)):
            return getattr(self._runner, method)(*arguments)


@inference()
def follow(runner: "OmniRunner", replica: Replica) -> None:
    """Makes the calls of the replica's first rank, for one turn."""
    with replica.in_pass():
        for method, arguments in replica.messages():
            getattr(runner, method)(*arguments)
