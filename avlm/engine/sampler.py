"""Greedy choice of the next token for many rows at once, entirely on the device."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from avlm.engine.devices import upload
from avlm.engine.jobs import Decoding, Request

NO_TOKEN = -1  # chosen where the logits are not finite


class Sampler:
    """Rows live in numbered slots. As in transformers, penalties look at the prompt as well as the answer."""

    def __init__(self, decoding: Decoding, slots: int, device: torch.device) -> None:
        self._decoding = decoding
        self._keeps_history = decoding.repetition_penalty != 1 or decoding.no_repeat_ngram_size > 0
        self._history = torch.zeros(slots, decoding.no_repeat_ngram_size, dtype=torch.int64, device=device)
        self._lengths = torch.zeros(slots, dtype=torch.int64, device=device)
        self.last_token = torch.zeros(slots, dtype=torch.int64, device=device)
        self._scripts: dict[int, Iterator[int]] = {}

    def begin(self, slot: int, request: Request) -> None:
        self._scripts.pop(slot, None)
        if request.script:
            self._scripts[slot] = iter(request.script)
        if not self._keeps_history:
            return
        prompt = request.tokens
        missing = len(prompt) + self._decoding.max_new_tokens - self._history.shape[1]
        if missing > 0:
            self._history = F.pad(self._history, (0, missing))
        self._history[slot, : len(prompt)] = upload(torch.from_numpy(prompt), self._history.device)
        self._lengths[slot].fill_(len(prompt))

    def pick(self, logits: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """The next token of each row, or NO_TOKEN."""
        best, tokens = (self._penalise(logits.float(), slots) if self._keeps_history else logits).max(dim=-1)
        if self._scripts:
            tokens = self._follow_scripts(tokens, slots)
        self.last_token[slots] = tokens
        if self._keeps_history:
            self._history[slots, self._lengths[slots]] = tokens
            self._lengths[slots] += 1
        return tokens.masked_fill(~best.isfinite(), NO_TOKEN)

    def _follow_scripts(self, tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Waits for the device, which only a comparison of engines can afford."""
        chosen = zip(slots.tolist(), tokens.tolist(), strict=True)
        return tokens.new_tensor([next(self._scripts.get(slot, iter(())), token) for slot, token in chosen])

    def _penalise(self, logits: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        vocabulary = logits.shape[1]
        lengths = self._lengths[slots, None]
        history = self._history[slots]
        # Unused places, and prompt tokens that the head can't produce, point at a spare column.
        unused = torch.arange(history.shape[1], device=history.device) >= lengths
        columns = history.masked_fill(unused, vocabulary).clamp(max=vocabulary)
        scores = F.pad(logits, (0, 1))

        penalty = self._decoding.repetition_penalty
        if penalty != 1:
            seen = scores.gather(1, columns)
            scores.scatter_(1, columns, torch.where(seen < 0, seen * penalty, seen / penalty))

        size = self._decoding.no_repeat_ngram_size
        if size > 0:
            tail = history.gather(1, (lengths + torch.arange(1 - size, 0, device=history.device)).clamp(min=0))
            repeats = (history.unfold(1, size, 1)[..., :-1] == tail[:, None]).all(dim=-1)
            scores.scatter_(1, columns[:, size - 1 :].masked_fill(~repeats, vocabulary), -torch.inf)
        return scores[:, :vocabulary]
