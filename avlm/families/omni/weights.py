"""Nemotron Omni's weights from a base of any kind and an adapter of any kind."""

from typing import Any, NamedTuple

import torch

from avlm.checkpoints.edits import Edits, Weight
from avlm.checkpoints.fill import match_tensors
from avlm.checkpoints.hf_tensors import open_tensors
from avlm.checkpoints.lora import read_adapter
from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.checkpoints.weight_map import WeightMap
from avlm.config.spec import ModelSpec
from avlm.families.omni import names
from avlm.families.omni.conv_biases import CONV_BIASES
from avlm.families.omni.megatron_files.adapter import read_bridge_adapter, why_merging_is_inexact
from avlm.families.omni.megatron_files.layout import open_base
from avlm.families.sources import ModelSources


def require_exact_merge(spec: ModelSpec, sources: ModelSources) -> None:
    if sources.megatron_adapter and (problem := why_merging_is_inexact(sources.megatron_adapter)):
        spec.refuse_new_run(problem)


class WeightPlan(NamedTuple):
    """Where each of a model's weights comes from."""

    weights: dict[str, Weight]  # for every target, by its name
    details: dict[str, str]


def plan_weights(sources: ModelSources, config: Any, model: WeightMap) -> WeightPlan:
    """Checks every tensor against the whole model, which may be on the meta device. Reads none of the base."""
    checkpoint, details = sources.checkpoint, {}
    if checkpoint.megatron:
        stored = open_base(checkpoint.megatron, config)
        details["checkpoint format"] = f"Megatron {checkpoint.megatron.format}"
    elif checkpoint.torch_save:
        stored = open_chunks(checkpoint.torch_save)
        details["checkpoint format"] = "NeMo AutoModel torch_save"
    else:
        stored = open_tensors(checkpoint.weight_files)
    if config.audio_config and (biases := list(filter(CONV_BIASES.search, stored))):
        if config.audio_config.convolution_bias:
            details["convolution biases"] = f"{len(biases)} applied in the audio tower"
        else:
            details["convolution biases"] = f"{len(biases)} left out: they are zero, or the adapter was trained without"
            stored = {name: tensor for name, tensor in stored.items() if name not in biases}
    frames_as_images = getattr(config, names.FRAMES_AS_IMAGES, False)
    if checkpoint.megatron and names.VIDEO_EMBEDDER not in stored:  # Megatron builds none at temporal size 1
        frames_as_images = config.vision_config.video_patch_dim == config.vision_config.patch_dim
    if frames_as_images and names.IMAGE_EMBEDDER in stored:
        stored[names.VIDEO_EMBEDDER] = stored[names.IMAGE_EMBEDDER]
    matched = match_tensors(model, stored, names.UNUSED, names.OPTIONAL)

    edits = Edits()
    if sources.megatron_adapter:
        edits = read_bridge_adapter(sources.megatron_adapter, config, model)
        details["adapter format"] = f"Megatron {sources.megatron_adapter.format}"
    elif sources.adapter:
        edits = read_adapter(sources.adapter, model, names.UNUSED, sources.extras.weights)
    if sources.adapter:
        details |= sources.extras.details
        details["adapter"] = f"merged into {len(edits.targets)} tensors"
    weights = {}
    for name, default in model.targets.items():
        if name.endswith("lambda1"):
            default = torch.full(default.shape, config.vision_config.layerscale_value)
        weights[name] = edits.applied_to(name, matched.get(name, default))
    (image,), (video,) = map(names.model_names, (names.IMAGE_EMBEDDER, names.VIDEO_EMBEDDER))
    if frames_as_images and video not in edits.targets:  # the adapter saw frames through the image embedder
        weights[video] = weights[image]
    return WeightPlan(weights, details)
