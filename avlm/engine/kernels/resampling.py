# mypy: allow-untyped-defs
"""Antialiased bicubic resizing, one axis at a time, straight from a decoder's bytes."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from avlm.engine.kernels.arguments import blocks_of

BLOCK = 1024


@triton.jit
def _cubic(distance):
    """Keys' filter with a = -0.5."""
    near, far = (1.5 * distance - 2.5) * distance * distance + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return tl.where(distance < 1, near, tl.where(distance < 2, far, 0.0))


@triton.jit(do_not_specialize=["size", "new_size", "inner", "taps"])
def _resample(x, out, size, new_size, inner, taps, ratio, stretch, BLOCK: tl.constexpr):
    """From (outer, size, inner) to (outer, new_size, inner)."""
    outer = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = place < new_size * inner
    centre = (place // inner + 0.5) * ratio
    first = tl.maximum((centre - 2 * stretch + 0.5).to(tl.int32), 0)
    x += outer * size * inner + place % inner
    total, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for tap in range(taps):
        source = first + tap
        weight = tl.where(source < size, _cubic(tl.abs(source - centre + 0.5) * (1 / stretch)), 0.0)
        total += weight * tl.load(x + source * inner, inside & (source < size), 0).to(tl.float32)
        mass += weight
    tl.store(out + outer * new_size * inner + place, total / mass, inside)


def _along(pixels: Tensor, axis: int, new_size: int) -> Tensor:
    outer, size, inner = pixels.shape[:axis], pixels.shape[axis], pixels.shape[axis + 1 :]
    out = pixels.new_empty(*outer, new_size, *inner, dtype=torch.float32)
    ratio = size / new_size
    stretch = max(ratio, 1.0)
    _resample[(outer.numel(), blocks_of(new_size * inner.numel(), BLOCK))](
        pixels, out, size, new_size, inner.numel(), math.ceil(4 * stretch), ratio, stretch, BLOCK
    )
    return out


def resize(frames: Tensor, height: int, width: int) -> Tensor:
    return _along(_along(frames.contiguous(), 1, height), 2, width).permute(0, 3, 1, 2)
