"""Reads weights that may be plain or quantised. A quantised one has ModelOpt's scales beside it, under their names."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from avlm.engine.kernels.arguments import FP8, Matrices


def linear(kernels: ModuleType, module: Any, x: torch.Tensor, with_bias: bool = True) -> torch.Tensor:
    bias = module.bias if with_bias else None
    if module.weight.dtype != FP8:
        return F.linear(x, module.weight, bias)
    product = kernels.fp8_linear(x, module.weight, module.weight_scale, module.input_scale)
    return product if bias is None else product.add_(bias)


def matrices_of(experts: Any, name: str) -> Matrices:
    values = getattr(experts, name)
    if values.dtype == FP8:
        return Matrices(values, getattr(experts, f"{name}_weight_scale"), getattr(experts, f"{name}_input_scale"))
    if values.dtype == torch.uint8:
        scales, block_scales = getattr(experts, f"{name}_weight_scale_2"), getattr(experts, f"{name}_weight_scale")
        return Matrices(values, scales, block_scales=block_scales)
    return Matrices(values)
