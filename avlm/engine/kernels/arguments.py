"""What kernels take, and their block sizes. Tokens are packed: one row a token, sequences one after another."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

# Attention works on tiles of this many tokens, which read their shared keys once.
PROMPT_TILE = 8
STEP_TILE = 4
MOST_BACKLOG = 3  # steps that a slot's recurrent state may lag by. More would leave room for fewer rows
SEGMENT_FIELDS = 5  # in a row of `Segments.table`
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# SplitMix64, whose nth number is a function of n: the step between its states, and the two factors that mix one.
SPLIT_MIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


@dataclass(frozen=True)
class Segments:
    """Sequences whose recurrent states don't depend on each other.

    A row of `table` is (first token, tokens, slot to read the state from, slot to write it to, backlog). Reading
    another slot than the one written is what forks a prefix; a negative source is an empty state. Only steps have a
    backlog. A step that writes another slot, as probes and padding do, leaves that slot unusable.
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
    """A Mamba-2 layer's float32 vectors, one entry a head."""

    decay_rate: torch.Tensor  # A, negative
    skip: torch.Tensor  # D
    step_bias: torch.Tensor
    step_limits: tuple[float, float]
    groups: int


class ScanStates(NamedTuple):
    """A Mamba-2 layer's slots. A step adds its inputs to the backlog or, if that is full, writes the state."""

    states: torch.Tensor  # (slots, heads, state size, head size), in float32
    backlogs: torch.Tensor  # (slots, MOST_BACKLOG, width): the x, B and raw time step of tokens that a state lacks


@dataclass(frozen=True)
class Matrices:
    """One matrix for each expert: plain, in FP8, or in NVFP4."""

    values: torch.Tensor  # (experts, outputs, inputs); NVFP4 has two inputs to a byte, the first in the low bits
    scales: torch.Tensor | None = None  # of each quantised matrix
    input_scales: torch.Tensor | None = None  # FP8: each expert's inputs are divided by its own, and rounded to FP8
    block_scales: torch.Tensor | None = None  # NVFP4: in FP8, one for each 16 inputs


@dataclass(frozen=True)
class ExpertWeights:
    """Squared-ReLU experts behind a sigmoid router."""

    up: Matrices
    down: Matrices
    choice_bias: torch.Tensor  # moves which experts are chosen, not their weights
    top_k: int
    normalise: bool
    scale: float
    first: int = 0  # the router's number for the first of these experts; tokens sent to others add nothing here


@dataclass(frozen=True)
class Lottery:
    """How each row's token is drawn. Every tensor has one entry a row."""

    states: torch.Tensor  # of the random numbers, one for each token from there on
    temperatures: torch.Tensor
    top_p: torch.Tensor
    floors: torch.Tensor  # lower logits are left out, before `top_p` is applied
    peaks: torch.Tensor  # the highest logits


def signed(bits: int) -> int:
    """The int64 with these low 64 bits."""
    return (bits + 2**63) % 2**64 - 2**63


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dot_block(size: int, limit: int = 1 << 30) -> int:
    """A block that covers `size`, up to `limit`. Triton's matrix products need at least 16."""
    return max(16, min(limit, power_of_two(size)))


def blocks_of(size: int, block: int) -> int:
    return -(-size // block)


def pipeline_stages(wanted: int, stage_bytes: int, device: torch.device, other_bytes: int = 0) -> int:
    """As many of the wanted stages as fit in the card's shared memory."""
    shared_bytes = getattr(_card(device), "shared_memory_per_block_optin", 1 << 30)
    return max(1, min(wanted, (shared_bytes - other_bytes) // stage_bytes))


def has_bulk_copies(device: torch.device) -> bool:
    """From Hopper on, a copy engine moves whole blocks to and from shared memory."""
    return getattr(_card(device), "major", 9) >= 9


@cache
def _card(device: torch.device) -> Any:
    """None in Triton's interpreter."""
    return torch.cuda.get_device_properties(device) if device.type == "cuda" else None
