# mypy: allow-untyped-defs
"""Mamba-2's state-space recurrence. It reads a state from one slot and writes it to another, so forks copy nothing."""

import torch
import triton
import triton.language as tl

from avlm.engine.kernels.arguments import ScanWeights, Segments
from avlm.engine.kernels.blocks import blocks_of, dot_block

CHUNK_SHAPE = {"BLOCK_T": 64, "BLOCK_P": 32, "num_warps": 4, "num_stages": 2}
STEP_SHAPE = {"BLOCK_T": 1, "BLOCK_P": 64, "num_warps": 4}


@triton.jit
def _time_step(raw, low, high):
    # log(1 + e) loses the digits of a small e, and trained steps go down to 1e-4.
    e = tl.exp(tl.minimum(raw, 20.0))
    softplus = tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.where(raw > 20, raw, tl.log(1 + e)))
    return tl.minimum(tl.maximum(softplus, low), high)


@triton.jit
def _scan(
    xbc, step, out, decay_rate, skip, step_bias, states, segments, step_stride, low, high,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """One program carries a slice of one head's (N, P) state through one sequence."""
    head = tl.program_id(1)
    segment = segments + tl.program_id(2) * 4
    first, length = tl.load(segment).to(tl.int64), tl.load(segment + 1)
    source, slot = tl.load(segment + 2).to(tl.int64), tl.load(segment + 3).to(tl.int64)
    n = tl.arange(0, BLOCK_N)
    p = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    in_state = (n < N)[:, None] & (p < P)[None, :]
    head_state = states + head * N * P + n[:, None] * P + p[None, :]
    state = tl.load(head_state + source * HEADS * N * P, in_state & (source >= 0), 0.0)

    WIDTH: tl.constexpr = HEADS * P + 2 * GROUPS * N
    x_at = xbc + first * WIDTH + head * P + p
    b_at = xbc + first * WIDTH + HEADS * P + head // (HEADS // GROUPS) * N + n
    c_at = b_at + GROUPS * N
    step_at = step + first * step_stride + head
    out_at = out + first * HEADS * P + head * P + p
    a, d, bias = tl.load(decay_rate + head), tl.load(skip + head), tl.load(step_bias + head)

    if BLOCK_T == 1:
        dt = _time_step(tl.load(step_at).to(tl.float32) + bias, low, high)
        x = tl.load(x_at, p < P, 0.0).to(tl.float32)
        state = state * tl.exp(a * dt) + tl.load(b_at, n < N, 0.0).to(tl.float32)[:, None] * (x * dt)[None, :]
        tl.store(out_at, tl.sum(state * tl.load(c_at, n < N, 0.0).to(tl.float32)[:, None], 0) + d * x, p < P)
    else:
        causal = tl.arange(0, BLOCK_T)[:, None] >= tl.arange(0, BLOCK_T)[None, :]
        for start in range(0, length, BLOCK_T):
            t = start + tl.arange(0, BLOCK_T)
            real = t < length
            x = tl.load(x_at[None, :] + t[:, None] * WIDTH, real[:, None] & (p < P)[None, :], 0.0)
            b = tl.load(b_at[None, :] + t[:, None] * WIDTH, real[:, None] & (n < N)[None, :], 0.0)
            c = tl.load(c_at[None, :] + t[:, None] * WIDTH, real[:, None] & (n < N)[None, :], 0.0)
            raw = tl.load(step_at + t * step_stride, real, 0.0).to(tl.float32)
            dt = tl.where(real, _time_step(raw + bias, low, high), 0.0)
            log_decay = tl.cumsum(a * dt, 0)
            whole = tl.sum(a * dt, 0)

            decay = tl.where(causal, tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0)), 0.0)
            mixing = tl.dot(c, tl.trans(b), input_precision="ieee") * decay * dt[None, :]
            y = tl.dot(c, state.to(c.dtype), input_precision="ieee") * tl.exp(log_decay)[:, None] + d * x.to(tl.float32)
            y = tl.dot(mixing.to(x.dtype), x, y, input_precision="ieee")
            tl.store(out_at[None, :] + t[:, None] * HEADS * P, y, real[:, None] & (p < P)[None, :])
            written = x.to(tl.float32) * (dt * tl.exp(whole - log_decay))[:, None]
            state = tl.dot(tl.trans(b), written.to(x.dtype), state * tl.exp(whole), input_precision="ieee")
    tl.store(head_state + slot * HEADS * N * P, state, in_state)


def scan(
    xbc: torch.Tensor,
    step: torch.Tensor,
    out: torch.Tensor,
    weights: ScanWeights,
    states: torch.Tensor,
    segments: Segments,
) -> None:
    _, heads, state_size, head_size = states.shape
    shape = STEP_SHAPE if segments.are_steps else CHUNK_SHAPE
    if xbc.dtype == torch.float32 and not segments.are_steps:  # no tensor cores, and twice the shared memory
        shape = {**shape, "BLOCK_T": 16, "num_stages": 1}
    low, high = weights.step_limits
    _scan[(blocks_of(head_size, shape["BLOCK_P"]), heads, len(segments.table))](
        xbc, step, out, weights.decay_rate, weights.skip, weights.step_bias, states, segments.table,
        step.stride(0), low, min(high, 1e30), heads, weights.groups, state_size, head_size, dot_block(state_size),
        **shape,
    )  # fmt: skip
