"""The layers that the packed engine runs as they are stored, and the tensors that it finds on their modules.

A linear layer has ModelOpt's `weight`, `weight_scale` and `input_scale`. Routed experts have each of those as a stack,
named `up_proj`, `up_proj_weight_scale` and so on. NVFP4 has `weight_scale_2` in place of `input_scale`.
"""

import re
from collections.abc import Mapping

import torch

from avlm.checkpoints.edits import Values
from avlm.checkpoints.quantised import BLOCK, Format, Quantised
from avlm.errors import RefusedError

Formats = Mapping[str, Format]  # by the name of a linear layer, or of a layer's routed experts

ALIGNMENT = 16  # FP8 products need their inputs and outputs in multiples of this
_MIXER = r"language_model\.model\.layers\.\d+\.mixer"
_LINEAR = re.compile(rf"({_MIXER}\.(?:shared_experts\.)?(?:in|out|q|k|v|o|up|down)_proj)\.weight")
_EXPERT = re.compile(rf"({_MIXER}\.experts)\.\d+\.(?:up|down)_proj\.weight")


def module_of(weight: str) -> str | None:
    """Its key in `Formats`, if it can have one."""
    match = _LINEAR.fullmatch(weight) or _EXPERT.fullmatch(weight)
    return match[1] if match else None


def runnable_formats(quantised: Mapping[str, Quantised], experts: int) -> dict[str, Format]:
    """Of the modules that can stay quantised, given the matrices by the model's names and the experts in a layer."""
    matrices: dict[str, list[Quantised]] = {}
    for name, matrix in quantised.items():
        is_whole = matrix.input_scale is not None if matrix.format == "fp8" else _EXPERT.fullmatch(name)
        if (module := module_of(name)) and is_whole and _is_aligned(matrix.shape):
            matrices.setdefault(module, []).append(matrix)
    return {
        module: found[0].format
        for module, found in matrices.items()
        if len(found) == (2 * experts if module.endswith(".experts") else 1)
        and all(matrix.format == found[0].format for matrix in found)
    }


def stored_parts(quantised: Mapping[str, Quantised], formats: Formats) -> dict[str, Values]:
    """What fills the tensors that `outline` gives those modules, by their names in a WeightMap."""
    return {
        name.removesuffix("weight") + leaf: values
        for name, matrix in quantised.items()
        if module_of(name) in formats
        for leaf, values in matrix.parts().items()
    }


def outline(model: torch.nn.Module, formats: Formats) -> set[str]:
    """Gives a model on the meta device its quantised tensors, and returns their names."""
    names = set()
    for name, format in formats.items():
        module = model.get_submodule(name)
        stacks = {"up_proj": "up_proj_", "down_proj": "down_proj_"}
        for leaf, prefix in ({"weight": ""} if isinstance(module, torch.nn.Linear) else stacks).items():
            codes, scales = _outlines(name, module.get_parameter(leaf).shape, format)
            setattr(module, leaf, torch.nn.Parameter(codes, requires_grad=False))
            for scale, tensor in scales.items():
                module.register_buffer(prefix + scale, tensor)
            names |= {f"{name}.{leaf}", *(f"{name}.{prefix}{scale}" for scale in scales)}
    return names


def _outlines(name: str, shape: tuple[int, ...], format: Format) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    *stack, outputs, inputs = shape
    if not _is_aligned((outputs, inputs)):  # dequantising it would make the arithmetic depend on the split
        raise RefusedError(
            f"this split leaves a rank {outputs} x {inputs} of {name}, but quantised layers need multiples of "
            f"{ALIGNMENT}. Split the model by expert_model_parallel_size alone, or use the BF16 checkpoint"
        )

    def empty(dtype: torch.dtype, *sizes: int) -> torch.Tensor:
        return torch.empty((*stack, *sizes), dtype=dtype, device="meta")

    if format == "fp8":
        scales = {"weight_scale": empty(torch.float32), "input_scale": empty(torch.float32)}
        return empty(torch.float8_e4m3fn, outputs, inputs), scales
    blocks = empty(torch.float8_e4m3fn, outputs, inputs // BLOCK)
    return empty(torch.uint8, outputs, inputs // 2), {"weight_scale": blocks, "weight_scale_2": empty(torch.float32)}


def _is_aligned(shape: tuple[int, ...]) -> bool:
    return all(size % ALIGNMENT == 0 for size in shape)
