"""transformers' Nemotron Omni model without its weights' values: whole, or one rank's share of it."""

import copy
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers.models.nemotron_h_omni import NemotronH_Omni_Reasoning_V3

from avlm.config.parallelism import WHOLE, Split
from avlm.engine.packed.sharding import local_config
from avlm.errors import RefusedError
from avlm.families.loaded import Placement
from avlm.families.omni import setup
from avlm.families.omni.quantised_layers import Formats, outline

ROUTER_WEIGHTS = ("mixer.gate.weight", "e_score_correction_bias")  # float32 in any dtype, as in transformers


def empty_model(config: Any, temporal_size: int, dtype: torch.dtype) -> Any:
    """transformers' own model, with its parameters on the meta device."""
    setup.set_dtype(config, dtype)
    config.text_config.use_mamba_kernels = True  # false does nothing but print a warning
    config.vision_config.video_patch_dim = temporal_size * config.vision_config.patch_dim
    with init_empty_weights(include_buffers=False):
        return NemotronH_Omni_Reasoning_V3(config)


def _empty_share(config: Any, temporal_size: int, dtype: torch.dtype, split: Split) -> Any:
    config = copy.deepcopy(config)
    config.text_config = local_config(config.text_config, split)
    model = empty_model(config, temporal_size, dtype)
    language = model.language_model
    for experts in (block.mixer.experts for block in language.model.layers if block.block_type == "moe"):
        for name, stack in list(experts.named_parameters()):
            setattr(experts, name, torch.nn.Parameter(stack[split.experts.of(len(stack))]))
    if split.rank > 0:  # it is sent embeddings, and picks no tokens
        language.lm_head = language.model.embeddings = None
        for name in [name for name, child in model.named_children() if child is not language]:
            setattr(model, name, None)
    return model


def allocate_model(
    config: Any, temporal_size: int, placement: Placement, split: Split = WHOLE, formats: Formats | None = None
) -> Any:
    """The model on the device, with those modules quantised. Only weights that a checkpoint may lack have values."""
    model = _empty_share(config, temporal_size, placement.dtype, split).requires_grad_(False)
    quantised = outline(model, formats or {})

    def dtype_of(name: str, tensor: torch.Tensor) -> torch.dtype:
        if name in quantised or not tensor.is_floating_point():
            return tensor.dtype
        return torch.float32 if name.endswith(ROUTER_WEIGHTS) else placement.dtype

    def placed(name: str, tensor: torch.Tensor) -> torch.Tensor:
        device, dtype = placement.device, dtype_of(name, tensor)
        return torch.empty_like(tensor, device=device, dtype=dtype) if tensor.is_meta else tensor.to(device, dtype)

    try:
        tensors = {name: placed(name, tensor) for name, tensor in model.state_dict().items()}
    except torch.OutOfMemoryError:
        needed = sum(part.numel() * dtype_of(name, part).itemsize for name, part in model.named_parameters()) / 2**30
        raise RefusedError(
            f"this rank's weights take {needed:.1f} GiB, more than is free on {placement.device}; "
            "raise expert_model_parallel_size to split them over more GPUs"
        ) from None
    for name, tensor in tensors.items():
        if name.endswith("lambda1"):
            tensor.fill_(config.vision_config.layerscale_value)
    model.load_state_dict(tensors, assign=True)
    return model.to(placement.device).eval()


def use_video_embedder(model: Any, temporal_size: int) -> None:
    """At temporal size 1 the tower would take a frame for an image, by its three channels."""
    if temporal_size == 1:
        embeddings = model.vision_model.embeddings
        embeddings.forward = partial(_embed, embeddings)


def _embed(embeddings: Any, pixels: torch.Tensor, image_grid: torch.Tensor | None = None) -> torch.Tensor:
    return embeddings.embed_video(pixels) if image_grid is None else embeddings.embed_image(pixels, image_grid)
