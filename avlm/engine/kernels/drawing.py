# mypy: allow-untyped-defs
"""Draws each row's token, without sorting the vocabulary.

The token with the highest logit plus Gumbel noise wins. If it lies outside `top_p`, then all that lie inside rank above
it, so those run again with the same noise. That ends with the winner of the filtered set, mostly in the first round.
"""

import torch
import triton
import triton.language as tl

from avlm.engine.kernels.arguments import SPLIT_MIX, Lottery, power_of_two

STEP, FIRST_FACTOR, SECOND_FACTOR = (tl.constexpr(number) for number in SPLIT_MIX)


@triton.jit
def _gumbel_noise(state, token):
    bits = state + token.to(tl.uint64) * STEP
    bits = (bits ^ (bits >> 30)) * FIRST_FACTOR
    bits = (bits ^ (bits >> 27)) * SECOND_FACTOR
    u = tl.minimum(((bits >> 32).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))  # 1 - u loses a small u's digits


@triton.jit
def _ranks_above(logit, token, other_logit, other_token):
    return (logit > other_logit) | ((logit == other_logit) & (token > other_token))


@triton.jit
def _winner(row, state, peak, temperature, bar_logit, bar_token, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Of the tokens that rank above the bar."""
    best, winners = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        logit = tl.load(row + token, token < VOCABULARY, float("-inf")).to(tl.float32)
        score = (logit - peak) / temperature + _gumbel_noise(state, token)
        leads = _ranks_above(logit, token, bar_logit, bar_token) & (score > best)
        best, winners = tl.where(leads, score, best), tl.where(leads, token, winners)
    return tl.max(tl.where(best == tl.max(best, 0), winners, 0), 0)


@triton.jit
def _mass_above(row, peak, temperature, bar_logit, bar_token, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    mass = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        logit = tl.load(row + token, token < VOCABULARY, float("-inf")).to(tl.float32)
        mass += tl.where(_ranks_above(logit, token, bar_logit, bar_token), tl.exp((logit - peak) / temperature), 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _draw(
    logits, out, states, temperatures, top_p, floors, peaks, stride, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    at = tl.program_id(0)
    row, state = logits + at.to(tl.int64) * stride, tl.load(states + at).to(tl.uint64)
    peak, temperature, share = tl.load(peaks + at), tl.load(temperatures + at), tl.load(top_p + at)
    floor = tl.load(floors + at)
    token = _winner(row, state, peak, temperature, floor, -1, VOCABULARY, BLOCK)
    if share < 1:
        kept_mass = share * _mass_above(row, peak, temperature, floor, -1, VOCABULARY, BLOCK)
        logit = tl.load(row + token).to(tl.float32)
        above = _mass_above(row, peak, temperature, logit, token, VOCABULARY, BLOCK)
        while (above >= kept_mass) & (above > 0):  # false for NaN too
            token = _winner(row, state, peak, temperature, logit, token, VOCABULARY, BLOCK)
            logit = tl.load(row + token).to(tl.float32)
            above = _mass_above(row, peak, temperature, logit, token, VOCABULARY, BLOCK)
    tl.store(out + at, token)


def draw(logits: torch.Tensor, lottery: Lottery) -> torch.Tensor:
    rows, vocabulary = logits.shape
    tokens = torch.empty_like(lottery.states)
    _draw[(rows,)](
        logits, tokens, lottery.states, lottery.temperatures, lottery.top_p, lottery.floors, lottery.peaks,
        logits.stride(0), vocabulary, min(4096, power_of_two(vocabulary)), num_warps=16,
    )  # fmt: skip
    return tokens
