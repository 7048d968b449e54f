"""Nemotron Omni's weights from a base of any kind and an adapter of any kind."""

from typing import Any, NamedTuple

import torch

from avlm.checkpoints import omni_names
from avlm.checkpoints.edits import Edits, Weight
from avlm.checkpoints.fill import match_tensors
from avlm.checkpoints.hf_tensors import open_tensors
from avlm.checkpoints.lora import read_adapter
from avlm.checkpoints.megatron.adapter import read_bridge_adapter
from avlm.checkpoints.megatron.layout import open_base
from avlm.checkpoints.weight_map import WeightMap
from avlm.inference.common.models.sources import ModelSources


class Plan(NamedTuple):
    weights: dict[str, Weight]  # for every target, by its name
    details: dict[str, str]


def plan_weights(sources: ModelSources, config: Any, model: WeightMap) -> Plan:
    """Checks every tensor against the whole model, which may be on the meta device. Reads none of the base."""
    checkpoint, details = sources.checkpoint, {}
    if checkpoint.megatron:
        stored = open_base(checkpoint.megatron, config)
        details["checkpoint format"] = f"Megatron {checkpoint.megatron.format}"
    else:
        stored = open_tensors(checkpoint.weight_files)
    frames_as_images = getattr(config, omni_names.FRAMES_AS_IMAGES, False)
    if checkpoint.megatron and omni_names.VIDEO_EMBEDDER not in stored:  # Megatron builds none at temporal size 1
        frames_as_images = config.vision_config.video_patch_dim == config.vision_config.patch_dim
    if frames_as_images and omni_names.IMAGE_EMBEDDER in stored:
        stored[omni_names.VIDEO_EMBEDDER] = stored[omni_names.IMAGE_EMBEDDER]
    matched = match_tensors(model, stored, omni_names.UNUSED, omni_names.OPTIONAL)

    edits = Edits()
    if sources.megatron_adapter:
        edits = read_bridge_adapter(sources.megatron_adapter, config, model)
        details["adapter format"] = f"Megatron {sources.megatron_adapter.format}"
    elif sources.adapter:
        edits = read_adapter(sources.adapter, model, omni_names.UNUSED)
    if sources.adapter:
        details["adapter"] = f"merged into {len(edits.targets)} tensors"
    weights = {}
    for name, default in model.targets.items():
        if name.endswith("lambda1"):
            default = torch.full(default.shape, config.vision_config.layerscale_value)
        weights[name] = edits.applied_to(name, matched.get(name, default))
    (image,), (video,) = map(omni_names.model_names, (omni_names.IMAGE_EMBEDDER, omni_names.VIDEO_EMBEDDER))
    if frames_as_images and video not in edits.targets:  # the adapter saw frames through the image embedder
        weights[video] = weights[image]
    return Plan(weights, details)
