# mypy: allow-untyped-defs
"""Norms and activations, each one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from avlm.engine.kernels.arguments import blocks_of, power_of_two


@triton.jit
def _add_norm(update, residual, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    total = tl.load(residual + place, inside, 0.0).to(tl.float32) + tl.load(update + place, inside, 0.0).to(tl.float32)
    total = total.to(residual.dtype.element_ty)
    tl.store(residual + place, total, inside)
    x = total.to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(out + place, normed * tl.load(weight + column, inside).to(tl.float32), inside)


def add_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = residual.shape
    out = torch.empty_like(residual)
    _add_norm[(tokens,)](update, residual, weight, out, eps, width, power_of_two(width))
    return out


@triton.jit
def _add_layer_norm(update, scale, residual, weight, bias, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    scaled = tl.load(update + place, inside, 0.0).to(tl.float32) * tl.load(scale + column, inside, 0.0).to(tl.float32)
    total = (tl.load(residual + place, inside, 0.0).to(tl.float32) + scaled).to(residual.dtype.element_ty)
    tl.store(residual + place, total, inside)
    x = total.to(tl.float32)
    x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + column, inside).to(tl.float32)
    tl.store(out + place, normed + tl.load(bias + column, inside).to(tl.float32), inside)


def add_layer_norm(update: Tensor, scale: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    tokens, width = residual.shape
    out = torch.empty_like(residual)
    _add_layer_norm[(tokens,)](update, scale, residual, weight, bias, out, eps, width, power_of_two(width), num_warps=2)
    return out


@triton.jit
def _gated_norm(x, gate, weight, out, gate_stride, eps, GROUPS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, BLOCK) < SIZE
    column = tl.program_id(1) * SIZE + tl.arange(0, BLOCK)
    place = token * GROUPS * SIZE + column
    z = tl.load(gate + token * gate_stride + column, inside, 0.0).to(tl.float32)
    gated = tl.load(x + place, inside, 0.0).to(tl.float32) * z * tl.sigmoid(z)
    normed = gated * tl.rsqrt(tl.sum(gated * gated) / SIZE + eps)
    tl.store(out + place, normed * tl.load(weight + column, inside).to(tl.float32), inside)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    size = x.shape[1] // groups
    out = torch.empty_like(x)
    _gated_norm[(len(x), groups)](
        x, gate, weight, out, gate.stride(0), eps, groups, size, power_of_two(size), num_warps=1
    )
    return out


@triton.jit
def _squared_relu(x, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = x + tl.program_id(0).to(tl.int64) * WIDTH + column
    value = tl.load(place, column < WIDTH).to(tl.float32)
    tl.store(place, tl.where(value < 0, 0.0, value * value), column < WIDTH)


def squared_relu(x: Tensor) -> Tensor:
    tokens, width = x.shape
    _squared_relu[(tokens, blocks_of(width, 2048))](x, width, 2048)
    return x
