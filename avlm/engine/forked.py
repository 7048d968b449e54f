"""The fast path for any transformers model with a plain KV cache: prefill a clip once and fork the stock cache."""

import copy
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import DynamicCache, DynamicLayer

from avlm.engine.devices import as_model_inputs, free_bytes, inference
from avlm.engine.draft import Draft
from avlm.engine.jobs import ClipJob, Feed, LogitsObserver, Outcome, Request, Tokens, cause_of, share_prefixes
from avlm.engine.sampler import Sampler

MAX_ROWS = 32
LIKELY_ANSWER = 512  # tokens. A batch is chosen for answers this long, whatever their limit


def why_forking_is_inexact(model: Any, is_given_positions: bool) -> str | None:
    """Forks are padded between prefix and question, which only masked attention with explicit positions ignores."""
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if any(type(layer) is not DynamicLayer for layer in DynamicCache(config=model.config).layers):
        return "it has sliding-window or recurrent layers"
    if hasattr(model.base_model, "get_rope_index") and not is_given_positions:
        return "its token positions depend on the video's layout"
    arguments = inspect.signature(model.forward).parameters
    if "token_type_ids" in arguments or "cross_attention_mask" in arguments:
        return "its attention is not simply causal"
    if not {"cache", "position_ids", "logits_to_keep"} <= set(arguments):
        return "its forward pass lacks `cache`, `position_ids` or `logits_to_keep`"
    return None


class ForkedEngine:
    """The engine that answers one clip at a time, its questions in batches."""

    description = "fast: each clip prefilled once, its transformers cache forked for the questions"

    def __init__(self, model: Any, batch_size: int | None, observer: LogitsObserver | None = None) -> None:
        self._model, self._batch_size, self._observer = model, batch_size, observer

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        while job := feed.take(wait=True):
            for prefix, requests in share_prefixes(job.requests):
                yield from self._answer_group(prefix, requests, job)

    def _answer_group(self, prefix: Tokens, requests: list[Request], job: ClipJob) -> Iterator[Outcome]:
        try:
            cache = self._prefill(prefix, requests[0], job.media)
        except Exception as error:
            cause = cause_of(error)
            yield from (Outcome(request.key, error=cause) for request in requests)
            return

        rows = self._batch_size or MAX_ROWS
        most_tokens = sys.maxsize if self._batch_size else self._tokens_that_fit(cache)
        waiting = sorted(requests, key=lambda request: len(request.tokens))  # like lengths need the least padding
        while waiting:
            batch = waiting[:rows]
            batch = batch[: max(1, int(most_tokens / max(map(_likely_length, batch))))]
            try:
                outcomes = self._decode(cache, len(prefix), batch, most_tokens)
            except Exception as error:
                outcomes = [Outcome(batch[0].key, error=cause_of(error))]
                if len(batch) > 1:  # out of memory, or one bad row: either way, try fewer
                    rows = len(batch) // 2
                    continue
            yield from outcomes
            answered = {outcome.key for outcome in outcomes}
            waiting = [request for request in waiting if request.key not in answered]

    @inference()
    def _prefill(self, prefix: Tokens, request: Request, media: Mapping[str, torch.Tensor]) -> Any:
        cache = DynamicCache(config=self._model.config)
        if len(prefix):
            inputs = {name: value[:, : len(prefix)] for name, value in request.token_inputs.items()}
            inputs |= {"input_ids": torch.from_numpy(prefix)[None], **media}
            if request.positions is not None:
                inputs["position_ids"] = request.positions[..., : len(prefix)]
            self._model(**as_model_inputs(inputs, self._model), cache=cache, use_cache=True, logits_to_keep=1)
        return cache

    def _tokens_that_fit(self, cache: Any) -> float:
        """Over all the rows of a batch. The cache is copied as it grows, and attention needs room too."""
        if not (shared := cache.get_seq_length()):
            return sys.maxsize
        token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) / shared
        return free_bytes(self._model.device) / (3 * token_bytes)

    @inference()
    def _decode(self, prefix_cache: Any, shared: int, batch: Sequence[Request], most_tokens: float) -> list[Outcome]:
        """If the rows outgrow the memory, the last ones get no outcome, and are left for another batch."""
        forks = _Forks(self._model, prefix_cache, shared, batch)
        sampler, drafts = Sampler(len(batch), self._model.device), list(map(Draft, batch))
        for slot, request in enumerate(batch):
            sampler.begin(slot, request)

        running = list(range(len(batch)))
        while True:
            chosen = sampler.pick(forks.logits, running)
            for slot, token, logits in zip(running, chosen.tolist(), forks.logits, strict=True):
                if self._observer:
                    self._observer(batch[slot].key, logits)
                drafts[slot].add(token)
                drafts[slot].read_logits(logits)
            _probe(forks, [drafts[slot] for slot in running])

            kept = [place for place, slot in enumerate(running) if not drafts[slot].ending]
            del kept[max(1, int(most_tokens / forks.length)) :]
            if not kept:
                return [outcome for draft in drafts if (outcome := draft.outcome)]
            if len(kept) < len(running):
                forks.keep(kept)
            running = [running[place] for place in kept]
            forks.step(chosen[kept])


def _likely_length(request: Request) -> int:
    return min(request.max_length, len(request.tokens) + LIKELY_ANSWER)


def _probe(forks: "_Forks", drafts: Sequence[Draft]) -> None:
    """Completes the readings of the answers that have just begun. A model's rows all have the same brackets."""
    choices = next((draft.request.choices for draft in drafts if draft.awaits_readings), None)
    for bracket in choices.brackets if choices else ():
        for draft, logits in zip(drafts, forks.probe(bracket), strict=True):
            draft.read_logits(logits)


class _Forks:
    """A batch of rows on copies of one prefix's cache, with the logits of each one's next token."""

    def __init__(self, model: Any, prefix_cache: Any, shared: int, batch: Sequence[Request]) -> None:
        self._model, self._cache = model, copy.deepcopy(prefix_cache)
        prompts = {id(request.tokens): request for request in batch}  # a row's samples share theirs
        self._cache.batch_repeat_interleave(len(prompts))
        tokens, self._mask, positions = (part.to(model.device) for part in _pad_suffixes([*prompts.values()], shared))
        self.logits, self._last_positions = self._forward(tokens, self._mask, positions), positions[..., -1:]
        if len(prompts) < len(batch):
            self.keep([list(prompts).index(id(request.tokens)) for request in batch])

    @property
    def length(self) -> int:
        return self._mask.shape[1]

    def keep(self, rows: list[int]) -> None:
        places = self._mask.new_tensor(rows)
        self._cache.batch_select_indices(places)
        self.logits, self._mask = self.logits[places], self._mask[places]
        self._last_positions = self._last_positions[..., places, :]

    def step(self, tokens: torch.Tensor) -> None:
        self._mask, self._last_positions = F.pad(self._mask, (0, 1), value=1), self._last_positions + 1
        self.logits = self._forward(tokens[:, None], self._mask, self._last_positions)

    def probe(self, token: int) -> torch.Tensor:
        """The logits that would follow this token. The rows stay as they are."""
        tokens = self._mask.new_full((len(self._mask), 1), token)
        logits = self._forward(tokens, F.pad(self._mask, (0, 1), value=1), self._last_positions + 1)
        self._cache.crop(-1)
        return logits

    def _forward(self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        return self._model(**inputs, cache=self._cache, use_cache=True, logits_to_keep=1).logits[:, -1]


def _pad_suffixes(batch: Sequence[Request], shared: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The questions aligned to the right, the attention mask over prefix and questions, and their positions."""
    longest = max(len(request.tokens) for request in batch)
    tokens = torch.empty(len(batch), longest - shared, dtype=torch.int64)
    mask, positions = torch.ones(len(batch), longest, dtype=torch.int64), []
    for row, request in enumerate(batch):
        padding = longest - len(request.tokens)
        tokens[row, :padding] = int(request.tokens[-1])  # any id will do that isn't a media placeholder
        tokens[row, padding:] = torch.from_numpy(request.tokens[shared:])
        mask[row, shared : shared + padding] = 0
        own = torch.arange(len(request.tokens))[None] if request.positions is None else request.positions
        positions.append(F.pad(own[..., shared:], (padding, 0)))
    return tokens, mask, torch.cat(positions, dim=-2)
