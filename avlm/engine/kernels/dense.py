# mypy: allow-untyped-defs
"""Dense products that cuBLAS does, with FP8 operands or with an activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from avlm.engine.kernels import twins
from avlm.engine.kernels.arguments import FP8, FP8_MAX, blocks_of

_LARGEST = tl.constexpr(FP8_MAX)


@triton.jit
def as_fp8(x, scale):
    return tl.clamp(x.to(tl.float32) / scale, -_LARGEST, _LARGEST, tl.PropagateNan.ALL).to(tl.float8e4nv)


@triton.jit
def _round_to_fp8(x, scale, out, size, BLOCK: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + place, as_fp8(tl.load(x + place, place < size), tl.load(scale)), place < size)


def fp8_linear(x: Tensor, weight: Tensor, weight_scale: Tensor, input_scale: Tensor) -> Tensor:
    rounded = torch.empty_like(x, dtype=FP8)
    _round_to_fp8[(blocks_of(x.numel(), 4096),)](x, input_scale, rounded, x.numel(), 4096)
    return torch._scaled_mm(rounded, weight.T, input_scale, weight_scale, out_dtype=x.dtype, use_fast_accum=True)


def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """cuBLAS has GELU in its tanh form, which is off by less than the rounding to bf16 that fusing saves."""
    if x.dtype != torch.bfloat16:
        return twins.gelu_linear(x, weight, bias)
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
