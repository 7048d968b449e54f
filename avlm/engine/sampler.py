"""Greedy choice of the next token for many rows at once, entirely on the device."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from avlm.engine.devices import upload
from avlm.engine.jobs import NO_TOKEN, Request


class Sampler:
    """The state of choosing, for rows in numbered slots. As in transformers, penalties look at the prompt too."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self.last_token = torch.zeros(slots, dtype=torch.int64, device=device)
        self._scripts: dict[int, Iterator[int]] = {}
        # Each pair of repetition penalty and n-gram size met so far has a number from 1. Only they need history.
        self._rules: dict[tuple[float, int], int] = {}
        self._rule_of, self._lengths = torch.zeros_like(self.last_token), torch.zeros_like(self.last_token)
        self._history = torch.zeros(slots, 0, dtype=torch.int64, device=device)

    def begin(self, slot: int, request: Request) -> None:
        self._scripts.pop(slot, None)
        if request.script:
            self._scripts[slot] = iter(request.script)
        rule = (request.sampling.repetition_penalty, request.sampling.no_repeat_ngram_size)
        if rule != (1, 0):
            self._keep_history(slot, request)
            self._rule_of[slot].fill_(self._rules.setdefault(rule, len(self._rules) + 1))
        elif self._rules:
            self._rule_of[slot].zero_()
            self._lengths[slot].zero_()

    def _keep_history(self, slot: int, request: Request) -> None:
        missing = max(request.max_length, request.sampling.no_repeat_ngram_size) - self._history.shape[1]
        if missing > 0:
            self._history = F.pad(self._history, (0, missing))
        self._history[slot, : len(request.tokens)] = upload(torch.from_numpy(request.tokens), self._history.device)
        self._lengths[slot].fill_(len(request.tokens))

    def pick(self, logits: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """The next token of each row, or NO_TOKEN."""
        best, tokens = (self._penalise(logits.float(), slots) if self._rules else logits).max(dim=-1)
        if self._scripts:
            tokens = self._follow_scripts(tokens, slots)
        self.last_token[slots] = tokens
        if self._rules:
            self._history[slots, self._lengths[slots]] = tokens
            self._lengths[slots] += self._rule_of[slots] > 0
        return tokens.masked_fill(~best.isfinite(), NO_TOKEN)

    def _follow_scripts(self, tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Waits for the device, which only a comparison of engines can afford."""
        chosen = zip(slots.tolist(), tokens.tolist(), strict=True)
        return tokens.new_tensor([next(self._scripts.get(slot, iter(())), token) for slot, token in chosen])

    def _penalise(self, logits: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        vocabulary = logits.shape[1]
        lengths = self._lengths[slots, None]
        history = self._history[slots]
        unused = torch.arange(history.shape[1], device=history.device) >= lengths
        scores = F.pad(logits, (0, 1))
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
