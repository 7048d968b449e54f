"""What kernels take, and their block sizes. Tokens are packed: one row a token, sequences one after another."""

from dataclasses import dataclass
from functools import cache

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


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dot_block(size: int, limit: int = 1 << 30) -> int:
    """A block that covers `size`, up to `limit`. Triton's matrix products need at least 16."""
    return max(16, min(limit, power_of_two(size)))


def blocks_of(size: int, block: int) -> int:
    return -(-size // block)


def pipeline_stages(wanted: int, stage_bytes: int, device: torch.device, other_bytes: int = 0) -> int:
    """As many of the wanted stages as fit in the card's shared memory."""
    return max(1, min(wanted, (_shared_bytes(device) - other_bytes) // stage_bytes))


@cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 1 << 30
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]
