"""Runs the planner's passes: embeds their tokens and media, applies the layers, and picks the next tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch

from avlm.engine.choices import Reading, take_readings
from avlm.engine.devices import Download, inference, upload, upload_integers
from avlm.engine.jobs import ClipJob, LogitsObserver, Tokens
from avlm.engine.kernels import kernels_for
from avlm.engine.packed.batch import ROW_COUNTS, Batch, Layout, padded
from avlm.engine.packed.graphs import StepGraphs
from avlm.engine.packed.passes import EMPTY_STATE, Branch, Pass, Prefix, Segment
from avlm.engine.packed.stack import LayerStack
from avlm.engine.sampler import Sampler
from avlm.engine.side_stream import Pending

PATCHES_A_TOKEN = 2  # the vision tower takes this many patches at once for each token of a full pass

# Waits for a pass. It gives a token for each of `Pass.sampled`, and the readings of the rows that have choices.
Results = Callable[[], tuple[list[int], dict[Branch, Reading]]]


class Encoder(Protocol):
    """A family's towers: from a clip's tensors to the embeddings that stand in for its placeholder tokens."""

    def read_weights(self) -> None: ...

    def is_placeholder(self, tokens: Tokens, pictures: Sequence[slice]) -> npt.NDArray[np.bool_]: ...

    def encode(self, media: Mapping[str, torch.Tensor], patch_budget: int) -> Pending: ...


class PackedRunner:
    """The language model, with its encoder and sampler, as the scheduler drives it."""

    @inference()
    def __init__(self, model: Any, stack: LayerStack, encoder: Encoder, observer: LogitsObserver | None) -> None:
        self._stack, self.device, self.capacity = stack, stack.device, stack.capacity
        self._embed, self._head = model.model.embeddings, model.lm_head
        self._encoder = encoder
        self._observer = observer
        self._features: WeakKeyDictionary[ClipJob, torch.Tensor] = WeakKeyDictionary()
        self._sampler = Sampler(self.capacity.slots + 1, self.device, kernels_for(self.device))
        self._step_tokens = self._sampler.last_token.clone()  # by slot; a probe's takes the row's place
        self.read_weights()
        self._graphs = None
        if self.device.type == "cuda" and stack.is_whole:
            padding = Segment(1, EMPTY_STATE, self.capacity.spare_slot, range(0), self.capacity.kv_tokens, 0)
            self._graphs = StepGraphs(self._step, self.capacity.rows, padding, self.device)
            for rows in (count for count in ROW_COUNTS if count < 2 * self.capacity.rows):
                self._head(self._head.weight.new_zeros(rows, self._head.in_features))  # loads its kernel

    @inference()
    def read_weights(self) -> None:
        """Takes up whatever values the model's tensors have now."""
        self._encoder.read_weights()
        self._features.clear()
        self._stack.read_weights()

    @inference()
    def launch(self, plan: Pass) -> Results:
        """Queues one forward pass without waiting for it."""
        for row in plan.started:
            self._sampler.begin(row.slot, row.request, row.draft.tokens)
        self._step_tokens.copy_(self._sampler.last_token)
        if plan.probes:
            self._step_tokens[self._upload([row.slot for row, _ in plan.probes])] = self._upload(plan.probe_tokens)
        self._stack.copy(plan.moves)
        steps = [segment for _, segment in (*plan.steps, *plan.probes)]
        if self._graphs and not plan.prefixes and not plan.suffixes and len(steps) <= self._graphs.rows:
            hidden = self._graphs.run(steps)
        else:
            hidden = self._forward(plan, steps)
        self._stack.copy(plan.forks)
        return self._choose(plan, self._head(hidden))

    def _choose(self, plan: Pass, logits: torch.Tensor) -> Results:
        sampled = plan.sampled
        if self._observer:
            for row, row_logits in zip(sampled, logits, strict=False):
                self._observer(row.request.key, row_logits)
        outputs = [self._sampler.pick(logits[: len(sampled)], [row.slot for row in sampled])]
        places = {row: place for place, row in enumerate(plan.with_logits) if row.draft.lacks_readings}
        choices = {row: row.request.choices for row in places if row.request.choices}
        if choices:
            outputs.append(take_readings(logits[self._upload([*places.values()])], [*choices.values()]))
        download = Download(*outputs)

        def results() -> tuple[list[int], dict[Branch, Reading]]:
            tokens, *readings = download.wait()
            values = iter(readings[0] if readings else ())
            return tokens, {row: list(islice(values, len(own.tokens))) for row, own in choices.items()}

        return results

    def _upload(self, integers: npt.ArrayLike) -> torch.Tensor:
        return upload_integers(integers, self.device)

    def _step(self, batch: Batch) -> torch.Tensor:
        return self._stack(self._embed_steps(batch), batch)

    def _embed_steps(self, batch: Batch) -> torch.Tensor:
        return self._embed(self._step_tokens[batch.step_slots])

    def _forward(self, plan: Pass, steps: list[Segment]) -> torch.Tensor:
        """The final hidden state of each of `plan.with_logits`, padded."""
        # Encoders first: the GPU then has work while the host lays out the rest.
        jobs = dict.fromkeys(prefix.job for prefix, _ in plan.prefixes)
        self._encode([job for job in jobs if job not in self._features and (job.media or job.features is not None)])
        prompts = [self._embed_prefix(prefix, segment) for prefix, segment in plan.prefixes]
        for prefix, _ in plan.prefixes:
            if prefix.is_last_of_clip and prefix.fed == len(prefix.tokens):
                self._features.pop(prefix.job, None)
        if plan.suffixes:
            suffixes = [row.suffix[segment.offset :][: segment.length] for row, segment in plan.suffixes]
            prompts.append(self._embed(self._upload(np.concatenate(suffixes))))
        layout = Layout(steps, *([segment for _, segment in part] for part in (plan.prefixes, plan.suffixes)))
        batch = layout.view(upload(layout.packed(), self.device))
        hidden = self._stack.lead(torch.cat([self._embed_steps(batch), *prompts]), layout, batch)

        owners = (*plan.steps, *plan.probes, *plan.prefixes, *plan.suffixes)
        places = {owner: place for place, (owner, _) in enumerate(owners)}
        return hidden[self._upload(padded([places[plan.started.get(row, row)] for row in plan.with_logits]))]

    def _embed_prefix(self, prefix: Prefix, segment: Segment) -> torch.Tensor:
        stop = segment.offset + segment.length
        embeddings = self._embed(self._upload(prefix.tokens[segment.offset : stop]))
        job = prefix.job
        if not job.media and job.features is None:
            return embeddings
        places = np.flatnonzero(self._encoder.is_placeholder(prefix.tokens, prefix.pictures))
        if len(features := self._features[job]) != len(places):
            raise ValueError(f"the encoders gave {len(features)} embeddings for {len(places)} placeholder tokens")
        first, last = np.searchsorted(places, [segment.offset, stop])
        embeddings.index_copy_(0, self._upload(places[first:last] - segment.offset), features[first:last])
        return embeddings

    def _start_features(self, job: ClipJob) -> Pending:
        if job.features:
            return partial(job.features.to, self.device)
        if not job.media:
            return lambda: self._embed.weight[:0]
        return self._encoder.encode(job.media, PATCHES_A_TOKEN * self.capacity.pass_tokens)

    def _encode(self, jobs: list[ClipJob]) -> None:
        """All are started before any is finished, so that their side work runs beside the last pass."""
        for job, pending in [(job, self._start_features(job)) for job in jobs]:
            self._features[job] = pending()
            if job.features is not None and not job.features:
                job.features.fill(self._features[job])
