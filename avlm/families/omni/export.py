"""Nemotron Omni as a native HF folder with the hub's tensor names, written a shard at a time."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file

from avlm.checkpoints.edits import Weight
from avlm.checkpoints.fill import Copy, fill
from avlm.checkpoints.locate import INDEX
from avlm.checkpoints.quantisation_config import first_quantised
from avlm.config.spec import ModelSpec
from avlm.errors import RefusedError
from avlm.families.omni import names, positions, setup
from avlm.families.omni.audio_scale import audio_details
from avlm.families.omni.blueprint import Blueprint
from avlm.families.omni.model import ROUTER_WEIGHTS
from avlm.families.omni.weights import plan_weights, require_exact_merge
from avlm.families.sources import ModelSources

SHARD_BYTES = 2 << 30


def write(spec: ModelSpec, sources: ModelSources, dtype: torch.dtype | None, folder: Path) -> dict[str, str]:
    """Without a dtype, each tensor keeps the one that it is stored in."""
    if spec.weights.vision_projector_activation != "relu2":
        raise RefusedError(f"{spec.cite('vision_projector_activation')} can't be exported: transformers squares it")
    if recipe := positions.stretched_by(spec, sources):
        raise RefusedError(f"{recipe} sets {positions.KEY}, which can't be exported: transformers has no such setting")
    if first_quantised(sources.checkpoint):
        raise RefusedError(f"{spec.cite('model_path')} is quantised, and an export can't be; give the BF16 checkpoint")
    require_exact_merge(spec, sources)
    model, targets, processor, video = Blueprint(torch.float32).describe(spec, sources)
    config = model.config
    if not processor.chat_template:
        raise RefusedError(f"{spec.cite('model_path')} has no chat template, so its export could answer nothing")
    weights, details = plan_weights(sources, config, targets)
    main_dtype = dtype or weights["language_model.model.embeddings.weight"].base.dtype

    tensors: dict[str, list[Weight]] = {}  # the hub joins the vision tower's q, k and v
    for name, weight in weights.items():
        if name.endswith("lambda1") and isinstance(weight.base, torch.Tensor):
            weight = Weight(weight.base.to(main_dtype))  # from the config, so stored in no dtype
        tensors.setdefault(names.hub_name(name), []).append(weight)
    if video.temporal_size == 1:
        _embed_frames_as_images(tensors, config)
    else:
        config.video_temporal_patch_size = config.vision_config.video_temporal_patch_size = video.temporal_size
    _write_shards(tensors, dtype, folder)
    config.architectures = [type(model).__name__]
    setup.set_dtype(config, main_dtype)
    config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    processor.save_pretrained(folder)
    details |= audio_details(spec, sources)
    return video.details | details | {"dtype": str(main_dtype).removeprefix("torch.")}


def _embed_frames_as_images(tensors: dict[str, list[Weight]], config: Any) -> None:
    """transformers has no temporal size 1: it takes a lone frame for an image, and wants a video embedder for two."""
    tensors[names.IMAGE_EMBEDDER] = (embedder,) = tensors[names.VIDEO_EMBEDDER]
    values = torch.empty(embedder.base.shape)
    embedder.copy_to(values)
    tensors[names.VIDEO_EMBEDDER] = [Weight((values.repeat(1, 2) / 2).to(embedder.base.dtype))]
    config.vision_config.video_patch_dim = 2 * config.vision_config.patch_dim
    setattr(config, names.FRAMES_AS_IMAGES, True)


def _write_shards(tensors: dict[str, list[Weight]], dtype: torch.dtype | None, folder: Path) -> None:
    outlines = {name: _outline(name, parts, dtype) for name, parts in tensors.items()}
    split = split_torch_state_dict_into_shards(outlines, max_shard_size=SHARD_BYTES)
    for file, held in split.filename_to_tensors.items():
        shard = {name: torch.empty(outlines[name].shape, dtype=outlines[name].dtype) for name in held}
        copies: list[Copy] = []
        for name, tensor in shard.items():
            parts = tensors[name]
            copies += map(Copy, parts, tensor.chunk(len(parts)) if len(parts) > 1 else [tensor])
        fill(copies, f"writing {file}")
        save_file(shard, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _outline(name: str, parts: list[Weight], dtype: torch.dtype | None) -> torch.Tensor:
    base = parts[0].base
    if name.endswith(ROUTER_WEIGHTS):  # a run holds these in float32, so rounding them would change its routing
        dtype = torch.float32 if parts[0].update or dtype == torch.float32 else None
    shape = (len(parts) * base.shape[0], *base.shape[1:]) if base.shape else ()
    return torch.empty(shape, dtype=dtype if dtype and base.dtype.is_floating_point else base.dtype, device="meta")
