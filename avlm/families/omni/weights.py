"""Nemotron Omni's weights from a base of any kind and an adapter of any kind."""

from typing import Any, NamedTuple

import torch

from avlm.checkpoints.edits import Edits, Values, Weight
from avlm.checkpoints.fill import match_tensors
from avlm.checkpoints.hf_tensors import open_tensors
from avlm.checkpoints.locate import Checkpoint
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


class BaseWeights(NamedTuple):
    """Where each of a model's weights comes from, before any adapter."""

    values: dict[str, Values]  # for every target, by its name
    details: dict[str, str]
    frames_as_images: bool = False  # the image embedder serves as the video embedder


class WeightPlan(NamedTuple):
    """Where each of a model's weights comes from."""

    weights: dict[str, Weight]  # for every target, by its name
    details: dict[str, str]


def plan_weights(sources: ModelSources, config: Any, model: WeightMap) -> WeightPlan:
    base = match_base(sources.checkpoint, config, model)
    edits, details = checked_edits(sources, config, model, base)
    weights = {name: edits.applied_to(name, values) for name, values in base.values.items()}
    return WeightPlan(weights, base.details | details)


def match_base(checkpoint: Checkpoint, config: Any, model: WeightMap) -> BaseWeights:
    """Checks every tensor against the whole model, which may be on the meta device. Reads none."""
    details = {}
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
    values: dict[str, Values] = {}
    for name, default in model.targets.items():
        if name.endswith("lambda1"):
            default = torch.full(default.shape, config.vision_config.layerscale_value)
        values[name] = matched.get(name, default)
    return BaseWeights(values, details, frames_as_images)


def read_edits(sources: ModelSources, config: Any, model: WeightMap, base: BaseWeights) -> Edits:
    if sources.adapter is None:
        return Edits()
    if sources.megatron_adapter:
        edits = read_bridge_adapter(sources.megatron_adapter, config, model)
    else:
        edits = read_adapter(sources.adapter, model, names.UNUSED, sources.extras.weights)
    (image,), (video,) = map(names.model_names, (names.IMAGE_EMBEDDER, names.VIDEO_EMBEDDER))
    if base.frames_as_images and video not in edits.targets:  # the adapter saw frames through the image embedder
        if image in edits.replacements:
            edits.replacements[video] = edits.replacements[image]
        if image in edits.updates:
            edits.updates[video] = edits.updates[image]
    return edits


def checked_edits(
    sources: ModelSources, config: Any, model: WeightMap, base: BaseWeights
) -> tuple[Edits, dict[str, str]]:
    """The adapter's edits, with what a run is told of them."""
    edits, details = read_edits(sources, config, model, base), {}
    if sources.megatron_adapter:
        details["adapter format"] = f"Megatron {sources.megatron_adapter.format}"
    if sources.adapter:
        edits.warn_if_untrained(sources.adapter)
        details |= sources.extras.details | {"adapter": f"merged into {len(edits.targets)} tensors"}
    return edits, details
