"""The probability that an answer begins with each option's letter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from avlm.engine.devices import upload_integers

Reading = Sequence[float]  # the log-probability of each of `Choices.tokens`, at one place


@dataclass(frozen=True, eq=False)
class Choices:
    """The ways in which an answer may begin with a letter: with one of its tokens, or with a bracket and then one.

    So it takes a reading where the answer begins, and one after each bracket, fed there as a *probe*.
    """

    letters: Mapping[str, Sequence[int]]
    brackets: Sequence[int]
    blanks: frozenset[int]  # white space, after which the answer has yet to begin

    @cached_property
    def tokens(self) -> list[int]:
        return [*self.brackets, *(token for tokens in self.letters.values() for token in tokens)]

    def logprobs(self, readings: Sequence[Reading]) -> dict[str, float]:
        paths = np.array(readings)
        paths[1:] += paths[0, : len(self.brackets), None]
        with np.errstate(invalid="ignore"):  # the caller looks for NaN
            by_token = dict(zip(self.tokens, np.logaddexp.reduce(paths), strict=True))
            return {
                letter: float(np.logaddexp.reduce([by_token[token] for token in tokens]))
                for letter, tokens in self.letters.items()
            }


def take_readings(logits: torch.Tensor, choices: Sequence[Choices]) -> torch.Tensor:
    """One for each row of logits, end to end."""
    rows = np.repeat(np.arange(len(choices)), [len(own.tokens) for own in choices])
    columns = [token for own in choices for token in own.tokens]
    places = upload_integers(np.stack([rows, columns]), logits.device)
    return logits.log_softmax(dim=1, dtype=torch.float32)[places[0], places[1]]
