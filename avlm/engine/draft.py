"""An answer while it is being written, as the host knows it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from avlm.engine.choices import Reading, take_readings
from avlm.engine.jobs import NON_FINITE, Outcome, Request


class Draft:
    """A request's tokens so far, and the readings for its choices. An engine adds to it until it has an outcome."""

    def __init__(self, request: Request, tokens: Sequence[int] = ()) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.ending: Outcome | None = None  # no token follows, but readings may
        # Where the answer begins, after any thought and white space, or the next place where it may. None in a thought.
        self.start = None if request.thought and request.thought.is_open else 0
        self._readings: list[Reading] = []
        for token in tokens:
            self.add(token)

    @property
    def length(self) -> int:
        return len(self.request.tokens) + len(self.tokens)

    @property
    def has_begun(self) -> bool:
        return self.start is not None and self.start < len(self.tokens)

    @property
    def lacks_readings(self) -> bool:
        """Whether it will take any more."""
        return (choices := self.request.choices) is not None and len(self._readings) <= len(choices.brackets)

    @property
    def awaits_readings(self) -> bool:
        """Whether it takes them now: that of its last token's logits, and then each probe's."""
        return self.lacks_readings and self.has_begun

    def add(self, token: int) -> None:
        thought, choices = self.request.thought, self.request.choices
        if choices and not self.has_begun:
            if thought and token == thought.opener:
                self.start = None
            elif (thought and token == thought.closer) or (self.start is not None and token in choices.blanks):
                self.start = len(self.tokens) + 1
        self.tokens.append(token)
        self.ending = self.request.outcome_after(self.tokens)

    def read(self, reading: Reading) -> None:
        if self.awaits_readings:
            self._readings.append(reading)

    def read_logits(self, logits: torch.Tensor) -> None:
        """Waits for the device."""
        if self.awaits_readings and self.request.choices:
            self.read(take_readings(logits[None], [self.request.choices]).tolist())

    def resumable(self) -> "Draft":
        """For a row whose state was lost. Probes need the state before the answer's first token."""
        return Draft(self.request, self.tokens[:-1]) if self.awaits_readings else self

    @property
    def outcome(self) -> Outcome | None:
        choices = self.request.choices
        if self.ending is None or self.ending.error or not choices or not self.has_begun:
            return self.ending
        if self.awaits_readings:
            return None
        logprobs = choices.logprobs(self._readings)
        if any(map(math.isnan, logprobs.values())):
            return Outcome(self.request.key, error=NON_FINITE)
        return replace(self.ending, choice_logprobs=logprobs)
