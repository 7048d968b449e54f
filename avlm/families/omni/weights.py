"""Nemotron Omni's weights from a base of any kind and an adapter of any kind."""

from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from avlm.checkpoints.edits import Edits, Values, Weight
from avlm.checkpoints.fill import match_tensors
from avlm.checkpoints.hf_tensors import open_tensors
from avlm.checkpoints.locate import Checkpoint
from avlm.checkpoints.lora import read_adapter
from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.checkpoints.quantisation_config import require_none_declared
from avlm.checkpoints.quantised import Quantised, unpack
from avlm.checkpoints.stored import StoredTensor
from avlm.checkpoints.weight_map import WeightMap
from avlm.config.spec import ModelSpec
from avlm.errors import RefusedError, list_names
from avlm.families.omni import names
from avlm.families.omni.conv_biases import CONV_BIASES
from avlm.families.omni.megatron_files.adapter import read_bridge_adapter, why_merging_is_inexact
from avlm.families.omni.megatron_files.layout import open_base
from avlm.families.omni.quantised_layers import Formats, runnable_formats
from avlm.families.sources import ModelSources


def require_exact_merge(spec: ModelSpec, sources: ModelSources) -> None:
    if sources.megatron_adapter and (problem := why_merging_is_inexact(sources.megatron_adapter)):
        spec.refuse_new_run(problem)


class BaseWeights(NamedTuple):
    """Where each of a model's weights comes from, before any adapter."""

    values: dict[str, Values]  # for every target, by its name. Those that are quantised read as their values
    details: dict[str, str]
    frames_as_images: bool = False  # the image embedder serves as the video embedder
    formats: Formats = MappingProxyType({})  # of the modules that can stay quantised
    quantised: Mapping[str, Quantised] = MappingProxyType({})  # by target
    kv_scales: int = 0  # how many the checkpoint holds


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
    """Checks every tensor against the whole model, which may be on the meta device. Reads only scalars."""
    details = {}
    if checkpoint.megatron:
        stored = open_base(checkpoint.megatron, config)
        details["checkpoint format"] = f"Megatron {checkpoint.megatron.format}"
    elif checkpoint.torch_save:
        stored = open_chunks(checkpoint.torch_save)
        details["checkpoint format"] = "NeMo AutoModel torch_save"
    else:
        stored = open_tensors(checkpoint.weight_files)
    stored, base = unpack_base(stored, config)
    if not base.quantised:
        require_none_declared(checkpoint.folder)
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
    return base._replace(values=values, details=details | base.details, frames_as_images=frames_as_images)


def unpack_base(stored: Mapping[str, StoredTensor], config: Any) -> tuple[dict[str, StoredTensor], BaseWeights]:
    """The tensors without their scales, and a base that has only what is known of its quantisation."""
    used = {name: tensor for name, tensor in stored.items() if not names.UNUSED.search(name)}
    tensors, matrices, kv_scales = unpack(used)
    quantised = {target: matrix for name, matrix in matrices.items() for target in names.model_names(name)}
    counts = sorted(Counter(matrix.format.upper() for matrix in matrices.values()).items())
    details = {"quantised matrices": ", ".join(f"{count:,} {format}" for format, count in counts)} if counts else {}
    formats = runnable_formats(quantised, config.text_config.n_routed_experts)
    return tensors, BaseWeights({}, details, formats=formats, quantised=quantised, kv_scales=kv_scales)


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
    if rounded := sorted(edits.targets & base.quantised.keys()):
        raise RefusedError(
            f"the adapter in {sources.adapter} changes weights that the base stores quantised, where the change would "
            f"be rounded away: {list_names(rounded)}. Give the BF16 base as model_path, or merge the adapter into that "
            "with `avlm export` and quantise the result"
        )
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
