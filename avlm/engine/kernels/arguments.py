"""What kernels and their twins take. Tokens are packed: one row a token, sequences one after another."""

from dataclasses import dataclass

import torch

# Attention works on tiles of this many tokens, which read their shared keys once.
PROMPT_TILE = 8
STEP_TILE = 4


@dataclass(frozen=True)
class Segments:
    """Sequences whose recurrent states don't depend on each other.

    A row of `table` is (first token, tokens, slot to read the state from, slot to write it to). Reading another slot
    than the one written is what forks a prefix; a negative source is an empty state.
    """

    table: torch.Tensor
    tokens: int
    longest: int
    are_steps: bool  # one token each


@dataclass(frozen=True)
class Tiles:
    """Neighbouring tokens that share a prefix's keys.

    A row of `table` is (first token, tokens, first shared key, shared keys). Besides the shared keys, token t sees
    those from `own_start[t]` to `position[t]`, its own.
    """

    table: torch.Tensor
    own_start: torch.Tensor
    position: torch.Tensor
    are_steps: bool  # each token is another sequence's; otherwise a tile lies within one sequence


@dataclass(frozen=True)
class ScanWeights:
    """A Mamba-2 layer's float32 vectors, one entry a head. Its states are (slots, heads, state size, head size)."""

    decay_rate: torch.Tensor  # A, negative
    skip: torch.Tensor  # D
    step_bias: torch.Tensor
    step_limits: tuple[float, float]
    groups: int


@dataclass(frozen=True)
class ExpertWeights:
    """Squared-ReLU experts behind a sigmoid router."""

    up: torch.Tensor  # (experts, width, hidden)
    down: torch.Tensor  # (experts, hidden, width)
    choice_bias: torch.Tensor  # moves which experts are chosen, not their weights
    top_k: int
    normalise: bool
    scale: float
    first: int = 0  # the router's number for the first of these experts; tokens sent to others add nothing here
