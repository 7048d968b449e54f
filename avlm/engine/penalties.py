"""transformers' repetition penalty and n-gram ban, for many rows at once. Both look at the prompt too."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from avlm.engine.devices import upload_integers
from avlm.engine.jobs import Request


class Penalties:
    """The tokens of rows in numbered slots, on the device. Until a row has a penalty, it does nothing."""

    def __init__(self, slots: int, device: torch.device) -> None:
        # Each pair of repetition penalty and n-gram size met so far has a number from 1. Only they need history.
        self._rules: dict[tuple[float, int], int] = {}
        self._rule_of, self._lengths = torch.zeros(2, slots, dtype=torch.int64, device=device)
        self._history = torch.zeros(slots, 0, dtype=torch.int64, device=device)

    def begin(self, slot: int, request: Request, generated: Sequence[int]) -> None:
        rule = (request.sampling.repetition_penalty, request.sampling.no_repeat_ngram_size)
        if rule != (1, 0):
            self._keep_history(slot, request, generated)
            self._rule_of[slot].fill_(self._rules.setdefault(rule, len(self._rules) + 1))
        elif self._rules:
            self._rule_of[slot].zero_()
            self._lengths[slot].zero_()

    def _keep_history(self, slot: int, request: Request, generated: Sequence[int]) -> None:
        missing = max(request.max_length, request.sampling.no_repeat_ngram_size) - self._history.shape[1]
        if missing > 0:
            self._history = F.pad(self._history, (0, missing))
        tokens = upload_integers(np.append(request.tokens, generated), self._history.device)
        self._history[slot, : len(tokens)] = tokens
        self._lengths[slot].fill_(len(tokens))

    def note(self, tokens: torch.Tensor, slots: torch.Tensor) -> None:
        if self._rules:
            self._history[slots, self._lengths[slots]] = tokens
            self._lengths[slots] += self._rule_of[slots] > 0

    def apply(self, logits: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        if not self._rules:
            return logits
        vocabulary = logits.shape[1]
        lengths = self._lengths[slots, None]
        history = self._history[slots]
        unused = torch.arange(history.shape[1], device=history.device) >= lengths
        scores = F.pad(logits.float(), (0, 1))
        for (penalty, size), number in self._rules.items():
            # Unused places, other rules' rows, and prompt tokens that the head can't produce point at a spare column.
            is_spared = unused | (self._rule_of[slots, None] != number)
            columns = history.masked_fill(is_spared, vocabulary).clamp(max=vocabulary)
            if penalty != 1:
                seen = scores.gather(1, columns)
                scores.scatter_(1, columns, torch.where(seen < 0, seen * penalty, seen / penalty))
            if size > 0:
                tail = history.gather(1, (lengths + torch.arange(1 - size, 0, device=history.device)).clamp(min=0))
                repeats = (history.unfold(1, size, 1)[..., :-1] == tail[:, None]).all(dim=-1)
                scores.scatter_(1, columns[:, size - 1 :].masked_fill(~repeats, vocabulary), -torch.inf)
        return scores[:, :vocabulary]
