"""Whether a run computes with a quantised checkpoint's numbers as they are stored, and what it is told of that."""

from typing import Any

import torch

from avlm.checkpoints.hf_tensors import open_tensors
from avlm.checkpoints.quantisation_config import first_quantised
from avlm.config.parts import Execution
from avlm.config.spec import ModelSpec
from avlm.engine.packed.stack import why_unsupported
from avlm.families.generation_options import needs_generate
from avlm.families.loaded import Placement
from avlm.families.omni import setup
from avlm.families.omni.quantised_layers import Formats, module_of
from avlm.families.omni.weights import BaseWeights, unpack_base
from avlm.families.sources import ModelSources

LEAST_CAPABILITY = (8, 9)  # Ada, the first with FP8 products


def why_placement_dequantises(execution: Execution, placement: Placement) -> str | None:
    """A dry load can't know the card, and takes it for one that has FP8."""
    if "cpu" in (execution.device, placement.device.type):
        return "the device is a CPU"
    if placement.dtype.itemsize != 2:
        return f"dtype is {placement.dtype_name}"
    if not placement.is_dry and torch.cuda.get_device_capability(placement.device) < LEAST_CAPABILITY:
        return "this GPU has no FP8 arithmetic"
    return None


def why_dequantised(is_packed: bool, execution: Execution, placement: Placement) -> str | None:
    return why_placement_dequantises(execution, placement) if is_packed else "the engine is plain"


def runs_packed(spec: ModelSpec, sources: ModelSources, config: Any) -> bool:
    return spec.execution.engine == "fast" and not needs_generate(sources) and not why_unsupported(config.text_config)


def foresee(spec: ModelSpec, sources: ModelSources, placement: Placement) -> str | None:
    """What `Family.arithmetic` gives."""
    if not first_quantised(checkpoint := sources.checkpoint):
        return None
    config = setup.build_config(sources.config_folder)
    if why_dequantised(runs_packed(spec, sources, config), spec.execution, placement):
        return "dequantised"
    _, base = unpack_base(open_tensors(checkpoint.weight_files), config)
    return " and ".join(sorted({format.upper() for format in base.formats.values()})) or "dequantised"


def arithmetic_details(base: BaseWeights, kept: Formats, obstacle: str | None, placement: Placement) -> dict[str, str]:
    """`kept` are the modules that stay quantised, and `obstacle` is why none does."""
    details, dtype = {}, placement.dtype_name
    if kept:
        uses = {
            "fp8": "FP8 with the checkpoint's activation scales",
            "nvfp4": f"NVFP4 weights with {dtype} activations",
        }
        parts = [use for format, use in uses.items() if format in kept.values()]
        if others := sum(module_of(name) not in kept for name in base.quantised):
            parts.append(f"{others:,} of {len(base.quantised):,} matrices dequantised to {dtype}")
        details["arithmetic"] = "; ".join(parts)
        if placement.is_dry:
            details["GPU assumed"] = "Ada or later. An older one dequantises, and needs as much memory as for BF16"
    elif base.quantised:
        details["arithmetic"] = f"dequantised to {dtype}, activations not rounded, as {obstacle}"
    if details or base.kv_scales:
        unused = f"; the checkpoint's {base.kv_scales} scales for it are not used" if base.kv_scales else ""
        details["KV cache"] = f"{dtype}, not quantised{unused}"
    return details
