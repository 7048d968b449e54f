# mypy: allow-untyped-defs
"""Mamba's short causal convolution over packed sequences, with its state in slots."""

import triton
import triton.language as tl
from torch import Tensor

from avlm.engine.kernels.arguments import SEGMENT_FIELDS, Segments, blocks_of, power_of_two

FIELDS = tl.constexpr(SEGMENT_FIELDS)


@triton.jit
def _inputs_at(x, history, has_history, x_stride, time, wanted, channel, TAPS: tl.constexpr, CHANNELS: tl.constexpr):
    """The inputs at each `time` of a sequence. Negative times lie in its stored history."""
    wanted = wanted[:, None] & (channel < CHANNELS)[None, :]
    time = time[:, None]
    fresh = tl.load(x + time.to(tl.int64) * x_stride + channel[None, :], wanted & (time >= 0), 0.0)
    stored = tl.load(history + (time + TAPS - 1) * CHANNELS + channel[None, :], wanted & (time < 0) & has_history, 0.0)
    return tl.where(time >= 0, fresh, stored)


@triton.jit
def _convolve(
    x, out, weight, bias, states, segments, x_stride,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    segment = segments + tl.program_id(2) * FIELDS
    first, length = tl.load(segment).to(tl.int64), tl.load(segment + 1)
    source, slot = tl.load(segment + 2).to(tl.int64), tl.load(segment + 3).to(tl.int64)
    if tl.program_id(1) * BLOCK_T >= length:
        return
    time = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)
    channel = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    inside = channel < CHANNELS
    x += first * x_stride
    history = states + source * (TAPS - 1) * CHANNELS

    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32) + tl.load(bias + channel, inside)[None, :]
    for tap in tl.static_range(TAPS):
        inputs = _inputs_at(
            x, history, source >= 0, x_stride, time + tap - TAPS + 1, time < length, channel, TAPS, CHANNELS
        )
        total += inputs.to(tl.float32) * tl.load(weight + tap * CHANNELS + channel, inside)[None, :]
    place = out + (first + time[:, None]) * CHANNELS + channel[None, :]
    tl.store(place, total * tl.sigmoid(total), (time < length)[:, None] & inside[None, :])

    # Only a sequence's first block reads the old state, so only that block may overwrite it.
    if tl.program_id(1) == 0:
        age = tl.arange(0, BLOCK_TAPS)
        kept = age < TAPS - 1
        last = _inputs_at(x, history, source >= 0, x_stride, length - TAPS + 1 + age, kept, channel, TAPS, CHANNELS)
        tl.debug_barrier()
        state = states + (slot * (TAPS - 1) + age[:, None]) * CHANNELS + channel[None, :]
        tl.store(state, last, kept[:, None] & inside[None, :])


def convolve(x: Tensor, out: Tensor, weight: Tensor, bias: Tensor, states: Tensor, segments: Segments) -> None:
    taps, channels = weight.shape
    block_t, block_c = (1, 1024) if segments.are_steps else (max(16, power_of_two(taps)), 256)
    grid = (blocks_of(channels, block_c), blocks_of(segments.longest, block_t), len(segments.table))
    _convolve[grid](
        x, out, weight, bias, states, segments.table, x.stride(0), taps, channels, power_of_two(taps), block_t, block_c
    )
