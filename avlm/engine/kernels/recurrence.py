# mypy: allow-untyped-defs
"""Mamba-2's state-space recurrence. It reads a state from one slot and writes it to another, so forks copy nothing.

A decoding step is one kernel, whose time is that of moving the state. So most steps don't write it: they add their
small inputs to the slot's backlog, which the next steps apply again.

Longer sequences take three kernels, so that the only sequential one does a single product a chunk: the time steps of
all chunks, then the state before each chunk, then the outputs of all chunks.
"""

import triton
import triton.language as tl
from torch import Tensor

from avlm.engine.kernels.arguments import (
    SEGMENT_FIELDS,
    ScanStates,
    ScanWeights,
    Segments,
    blocks_of,
    dot_block,
    power_of_two,
)

FIELDS = tl.constexpr(SEGMENT_FIELDS)
CHUNK = {2: 64, 4: 16}  # tokens, by bytes a number: float32 has no tensor cores and needs more registers
STEP_SHAPE = {"BLOCK_N": 4, "STAGES": 5, "num_warps": 1}
CARRY_SHAPE = {"BLOCK_N": 64, "num_warps": 4, "num_stages": 3}
OUTPUT_SHAPE = {"num_warps": 4, "num_stages": 3}


@triton.jit
def _time_step(raw, low, high):
    # log(1 + e) loses the digits of a small e, and trained steps go down to 1e-4.
    e = tl.exp(tl.minimum(raw, 20.0))
    softplus = tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.where(raw > 20, raw, tl.log(1 + e)))
    return tl.minimum(tl.maximum(softplus, low), high)


@triton.jit
def _step(
    xbc, step, out, decay_rate, skip, step_bias, states, backlogs, segments, step_stride, low, high,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, P: tl.constexpr, MOST: tl.constexpr,
    ALL_N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    head, segment = tl.program_id(0), segments + tl.program_id(1) * FIELDS
    token, backlog = tl.load(segment).to(tl.int64), tl.load(segment + 4)
    source, slot = tl.load(segment + 2).to(tl.int64), tl.load(segment + 3).to(tl.int64)
    p = tl.arange(0, BLOCK_P)[None, :]
    # A token's x and B lie at the same places in `xbc` and in a backlog, which has the inputs' dtype.
    WIDTH: tl.constexpr = HEADS * P + GROUPS * N + HEADS
    x_at, b_at, step_at = head * P + p, HEADS * P + head // (HEADS // GROUPS) * N, WIDTH - HEADS + head
    xbc += token * (HEADS * P + 2 * GROUPS * N)
    step += token * step_stride + head

    # For each token, newest first: a pointer to its B, and its x times dt and the decay since. In place of a token
    # that the backlog doesn't have, the current one is read again, with a dt of 0.
    decay, b_starts, scaled_x = 1.0, (), ()
    for i in tl.static_range(MOST, -1, -1):
        inputs = tl.where(i < backlog, backlogs + (source * MOST + i) * WIDTH, xbc)
        raw = tl.load(tl.where(i < backlog, inputs + step_at, step)).to(tl.float32)
        dt = tl.where(i <= backlog, _time_step(raw + tl.load(step_bias + head), low, high), 0.0)
        b_starts += (inputs + b_at,)  # type: ignore[assignment]
        scaled_x += (tl.load(inputs + x_at, p < P, 0.0).to(tl.float32) * (dt * decay),)  # type: ignore[assignment]
        decay *= tl.exp(tl.load(decay_rate + head) * dt)

    y = tl.zeros((BLOCK_N, BLOCK_P), tl.float32)
    for first in tl.range(0, N, BLOCK_N, num_stages=STAGES):
        n = first + tl.arange(0, BLOCK_N)[:, None]
        cell, in_state = states + (head * N + n) * P + p, (n < N) & (p < P)
        state = tl.load(cell + source * HEADS * N * P, in_state & (source >= 0), 0.0) * decay
        for i in tl.static_range(MOST + 1):
            state += tl.load(b_starts[i] + n, n < N, 0.0).to(tl.float32) * scaled_x[i]
        y += state * tl.load(xbc + b_at + GROUPS * N + n, n < N, 0.0).to(tl.float32)
        tl.store(cell + slot * HEADS * N * P, state, in_state & (backlog == MOST))

    x = tl.load(xbc + x_at, p < P, 0.0)
    tl.store(out + token * HEADS * P + x_at, tl.sum(y, 0)[None, :] + tl.load(skip + head) * x.to(tl.float32), p < P)
    if backlog < MOST:
        entry, all_n = backlogs + (slot * MOST + backlog) * WIDTH, tl.arange(0, ALL_N)
        keeps_b = (all_n < N) & (head % (HEADS // GROUPS) == 0)
        tl.store(entry + x_at, x, p < P)
        tl.store(entry + b_at + all_n, tl.load(xbc + b_at + all_n, keeps_b), keeps_b)
        tl.store(entry + step_at, tl.load(step))


@triton.jit
def _sequence(segments, CHUNK: tl.constexpr):
    """This program's first token, length and first chunk. Each earlier sequence may end in one partial chunk."""
    first = tl.load(segments + tl.program_id(2) * FIELDS)
    first_chunk = (first - tl.load(segments)) // CHUNK + tl.program_id(2)
    return first.to(tl.int64), tl.load(segments + tl.program_id(2) * FIELDS + 1), first_chunk.to(tl.int64)


@triton.jit
def _decays(
    step, decay_rate, step_bias, decays, segments, step_stride, low, high,
    HEADS: tl.constexpr, BLOCK_H: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """For each chunk and head: dt, the log of the decay since the chunk began, and dt times the decay until it ends."""
    first, length, chunk = _sequence(segments, CHUNK)
    if tl.program_id(1) * CHUNK >= length:
        return
    head = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    t = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    real = (head < HEADS) & (t < length)
    raw = tl.load(step + (first + t) * step_stride + head, real, 0.0).to(tl.float32)
    dt = tl.where(real, _time_step(raw + tl.load(step_bias + head, head < HEADS, 0.0), low, high), 0.0)
    log_steps = tl.load(decay_rate + head, head < HEADS, 0.0) * dt
    log_decay = tl.cumsum(log_steps, 1)
    at = decays + ((chunk + tl.program_id(1)) * HEADS + head) * 3 * CHUNK + t % CHUNK
    tl.store(at, dt, head < HEADS)
    tl.store(at + CHUNK, log_decay, head < HEADS)
    tl.store(at + 2 * CHUNK, dt * tl.exp(tl.min(log_decay, 1)[:, None] - log_decay), head < HEADS)


@triton.jit
def _carry(
    xbc, decays, entering, states, segments,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
    BLOCK_P: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Carries a slice of one head's (N, P) state through a sequence, and leaves a copy before each chunk."""
    first, length, first_chunk = _sequence(segments, CHUNK)
    head, segment = tl.program_id(1), segments + tl.program_id(2) * FIELDS
    source, slot = tl.load(segment + 2).to(tl.int64), tl.load(segment + 3).to(tl.int64)
    n, p, t = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_P), tl.arange(0, CHUNK)
    in_state = (n < N)[:, None] & (p < P)[None, :]
    cell = head * N * P + n[:, None] * P + p[None, :]
    state = tl.load(states + source * HEADS * N * P + cell, in_state & (source >= 0), 0.0)

    WIDTH: tl.constexpr = HEADS * P + 2 * GROUPS * N
    x_at = xbc + (first + t[:, None]) * WIDTH + head * P + p[None, :]
    b_at = xbc + (first + t[:, None]) * WIDTH + HEADS * P + head // (HEADS // GROUPS) * N + n[None, :]
    for chunk in range(tl.cdiv(length, CHUNK)):
        real = (chunk * CHUNK + t < length)[:, None]
        x = tl.load(x_at + chunk * CHUNK * WIDTH, real & (p < P)[None, :], 0.0)
        b = tl.load(b_at + chunk * CHUNK * WIDTH, real & (n < N)[None, :], 0.0)
        at = decays + ((first_chunk + chunk) * HEADS + head) * 3 * CHUNK
        written = (x.to(tl.float32) * tl.load(at + 2 * CHUNK + t)[:, None]).to(x.dtype)
        tl.store(entering + (first_chunk + chunk) * HEADS * N * P + cell, state, in_state)
        state = tl.dot(tl.trans(b), written, state * tl.exp(tl.load(at + 2 * CHUNK - 1)), input_precision="ieee")
    tl.store(states + slot * HEADS * N * P + cell, state, in_state)


@triton.jit
def _outputs(
    xbc, decays, entering, skip, out, segments,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
    BLOCK_P: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One chunk of the heads of one group, which share B and C."""
    first, length, chunk = _sequence(segments, CHUNK)
    if tl.program_id(1) * CHUNK >= length:
        return
    chunk += tl.program_id(1)
    n, p, t = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_P), tl.arange(0, CHUNK)
    real = (tl.program_id(1) * CHUNK + t < length)[:, None]
    token = first + tl.program_id(1) * CHUNK + t[:, None]
    row = xbc + token * (HEADS * P + 2 * GROUPS * N)
    b_at = row + HEADS * P + tl.program_id(0) * N + n[None, :]
    b, c = tl.load(b_at, real & (n < N)[None, :], 0.0), tl.load(b_at + GROUPS * N, real & (n < N)[None, :], 0.0)
    overlap = tl.where(t[:, None] >= t[None, :], tl.dot(c, tl.trans(b), input_precision="ieee"), 0.0)

    for member in range(HEADS // GROUPS):
        head = tl.program_id(0) * (HEADS // GROUPS) + member
        at = decays + (chunk * HEADS + head) * 3 * CHUNK + t
        dt, log_decay = tl.load(at), tl.load(at + CHUNK)
        x = tl.load(row + head * P + p[None, :], real & (p < P)[None, :], 0.0)
        cell = entering + ((chunk * HEADS + head) * N + n[:, None]) * P + p[None, :]
        state = tl.load(cell, (n < N)[:, None] & (p < P)[None, :], 0.0)
        mixing = overlap * tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0)) * dt[None, :]
        y = tl.dot(c, state, input_precision="ieee") * tl.exp(log_decay)[:, None]
        y = tl.dot(mixing.to(x.dtype), x, y, input_precision="ieee") + tl.load(skip + head) * x.to(tl.float32)
        tl.store(out + (token * HEADS + head) * P + p[None, :], y, real & (p < P)[None, :])


def scan(xbc: Tensor, step: Tensor, out: Tensor, weights: ScanWeights, slots: ScanStates, segments: Segments) -> None:
    states, backlogs = slots
    _, heads, state_size, head_size = states.shape
    sizes = (heads, weights.groups, state_size, head_size)
    table, sequences = segments.table, len(segments.table)
    stepping = (table, step.stride(0), weights.step_limits[0], min(weights.step_limits[1], 1e30))
    if segments.are_steps:
        _step[(heads, sequences)](
            xbc, step, out, weights.decay_rate, weights.skip, weights.step_bias, states, backlogs, *stepping,
            *sizes, backlogs.shape[1], power_of_two(state_size), power_of_two(head_size), **STEP_SHAPE,
        )  # fmt: skip
        return

    chunk, block_p = CHUNK[xbc.element_size()], dot_block(head_size)
    all_chunks, most_chunks = segments.tokens // chunk + sequences, blocks_of(segments.longest, chunk)
    decays = states.new_empty(all_chunks, heads, 3, chunk)
    entering = xbc.new_empty(all_chunks, heads, state_size, head_size)
    _decays[(blocks_of(heads, 16), most_chunks, sequences)](
        step, weights.decay_rate, weights.step_bias, decays, *stepping, heads, 16, chunk
    )
    _carry[(blocks_of(state_size, CARRY_SHAPE["BLOCK_N"]), heads, sequences)](
        xbc, decays, entering, states, table, *sizes, block_p, chunk, **CARRY_SHAPE
    )
    _outputs[(weights.groups, most_chunks, sequences)](
        xbc, decays, entering, weights.skip, out, table, *sizes, block_p, chunk, dot_block(state_size), **OUTPUT_SHAPE
    )
