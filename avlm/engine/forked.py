"""The fast path for any transformers model with a plain KV cache: prefill a clip once and fork the stock cache."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from avlm.engine.devices import as_model_inputs, free_bytes, inference
from avlm.engine.jobs import ClipJob, Feed, LogitsObserver, Outcome, Request, Tokens, cause_of, share_prefixes
from avlm.engine.sampler import Sampler

MAX_ROWS = 32


def why_forking_is_inexact(model: Any) -> str | None:
    """Forks are padded between prefix and question, which only masked attention with explicit positions ignores."""
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if any(type(layer) is not DynamicLayer for layer in DynamicCache(config=model.config).layers):
        return "it has sliding-window or recurrent layers"
    if hasattr(model.base_model, "get_rope_index"):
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

        rows = self._batch_size or self._rows_that_fit(cache, requests)
        waiting = sorted(requests, key=lambda request: len(request.tokens))  # like lengths need the least padding
        while waiting:
            batch = waiting[:rows]
            try:
                outcomes = self._decode(cache, len(prefix), batch)
            except Exception as error:
                outcomes = [Outcome(batch[0].key, error=cause_of(error))]
                if len(batch) > 1:  # out of memory, or one bad row: either way, try fewer
                    rows = len(batch) // 2
                    continue
            yield from outcomes
            del waiting[: len(batch)]

    @inference()
    def _prefill(self, prefix: Tokens, request: Request, media: Mapping[str, torch.Tensor]) -> Any:
        cache = DynamicCache(config=self._model.config)
        if len(prefix):
            inputs = {name: value[:, : len(prefix)] for name, value in request.token_inputs.items()}
            inputs |= {"input_ids": torch.from_numpy(prefix)[None], **media}
            self._model(**as_model_inputs(inputs, self._model), cache=cache, use_cache=True, logits_to_keep=1)
        return cache

    def _rows_that_fit(self, cache: Any, requests: Sequence[Request]) -> int:
        shared = cache.get_seq_length()
        if not shared:
            return MAX_ROWS
        token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) / shared
        longest = max(request.max_length for request in requests)
        return int(np.clip(free_bytes(self._model.device) / (3 * token_bytes * longest), 1, MAX_ROWS))

    @inference()
    def _decode(self, prefix_cache: Any, shared: int, batch: Sequence[Request]) -> list[Outcome]:
        device = self._model.device
        cache = copy.deepcopy(prefix_cache)
        cache.batch_repeat_interleave(len(batch))
        tokens, mask = (tensor.to(device) for tensor in _pad_suffixes(batch, shared))
        sampler = Sampler(len(batch), device)
        for slot, request in enumerate(batch):
            sampler.begin(slot, request)

        generated: list[list[int]] = [[] for _ in batch]
        outcomes: dict[int, Outcome] = {}
        running = list(range(len(batch)))
        while running:
            positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            logits = self._model(
                input_ids=tokens,
                attention_mask=mask,
                position_ids=positions,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            ).logits[:, -1]
            chosen = sampler.pick(logits, torch.tensor(running, device=device))
            for slot, token, row_logits in zip(running, chosen.tolist(), logits, strict=True):
                request = batch[slot]
                if self._observer:
                    self._observer(request.key, row_logits)
                generated[slot].append(token)
                if outcome := request.outcome_after(generated[slot]):
                    outcomes[slot] = outcome

            kept = [place for place, slot in enumerate(running) if slot not in outcomes]
            if len(kept) < len(running):
                cache.batch_select_indices(torch.tensor(kept, dtype=torch.int64, device=device))
            running = [running[place] for place in kept]
            tokens, mask = chosen[kept, None], torch.nn.functional.pad(mask[kept], (0, 1), value=1)
        return list(outcomes.values())


def _pad_suffixes(batch: Sequence[Request], shared: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The questions aligned to the right, and the attention mask over prefix and questions."""
    longest = max(len(request.tokens) for request in batch)
    tokens = torch.empty(len(batch), longest - shared, dtype=torch.int64)
    mask = torch.ones(len(batch), longest, dtype=torch.int64)
    for row, request in enumerate(batch):
        padding = longest - len(request.tokens)
        tokens[row, :padding] = int(request.tokens[-1])  # any id will do that isn't a media placeholder
        tokens[row, padding:] = torch.from_numpy(request.tokens[shared:])
        mask[row, shared : shared + padding] = 0
    return tokens, mask
