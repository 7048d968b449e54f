"""All that sets one run's Nemotron Omni apart from the other runs on its base."""

import hashlib
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from avlm.checkpoints.edits import Edits, Values, as_tensor
from avlm.config.spec import ModelSpec
from avlm.families.omni.arithmetic import runs_packed
from avlm.families.omni.audio_scale import audio_details
from avlm.families.omni.blueprint import Blueprint, Description
from avlm.families.omni.positions import position_details, stretched_by
from avlm.families.omni.weights import BaseWeights, checked_edits, read_edits, require_exact_merge
from avlm.families.sources import ModelSources
from avlm.families.switch import Adapter


class TowerSettings(NamedTuple):
    """How the towers compute, besides their weights."""

    scales_audio: bool
    has_conv_biases: bool
    projector_activation: str
    stretches_positions: bool


class Variant(NamedTuple):
    """A run's model, checked and ready to be applied."""

    spec: ModelSpec
    description: Description
    base: BaseWeights
    adapter: Adapter
    settings: TowerSettings
    tower_edits: str  # a digest
    is_packed: bool  # whether its engine is
    details: dict[str, str]

    @property
    def towers(self) -> Hashable:
        processor = self.description.processor
        parts = (processor.video_processor, processor.image_processor, processor.feature_extractor)
        view = self.spec.view  # pruned features hold the frame labels too
        pruning = view.video_pruning_rate and (view.video_pruning_rate, view.include_video_metadata)
        return self.settings, self.tower_edits, pruning, *(part.to_json_string() for part in parts)


def plan_variant(blueprint: Blueprint, spec: ModelSpec, sources: ModelSources) -> Variant:
    require_exact_merge(spec, sources)
    run = blueprint.describe(spec, sources)
    config, stretches, base = run.twin.config, stretched_by(spec, sources), blueprint.base(sources, run)
    adapter = Adapter.of(sources, partial(read_edits, sources, config, run.weights, base))
    edits, adapter_details = checked_edits(sources, config, run.weights, base)
    scales_audio = bool(config.audio_config and config.audio_config.scale_input)
    activation = spec.weights.vision_projector_activation
    settings = TowerSettings(scales_audio, run.has_conv_biases, activation, bool(stretches))
    details = run.video.details | audio_details(spec, sources) | position_details(stretches)
    details |= base.details | adapter_details
    digest = _digest_of_tower_edits(edits, base, embeds_labels=spec.view.video_pruning_rate > 0)
    return Variant(spec, run, base, adapter, settings, digest, runs_packed(spec, sources, config), details)


def _digest_of_tower_edits(edits: Edits, base: BaseWeights, embeds_labels: bool) -> str:
    """By content: each step of a training may save the same frozen tower again."""
    digest = hashlib.sha256()
    names = {name for name in edits.targets if not name.startswith("language_model.")}
    if embeds_labels:
        names |= {name for name in edits.targets if name.startswith("language_model.model.embeddings.")}
    for name in sorted(names):
        for role, tensor in _changes(name, edits, base.values.get(name)):
            digest.update(f"{name} {role} {tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _changes(name: str, edits: Edits, base: Values | None) -> Iterator[tuple[str, torch.Tensor]]:
    if replacement := edits.replacements.get(name):
        values = replacement.read()
        if base is None or not values.equal(as_tensor(base)):
            yield "values", values
    if update := edits.updates.get(name):
        yield f"A times {update.scale}", as_tensor(update.a).contiguous()
        yield "B", as_tensor(update.b).contiguous()
        if update.magnitude is not None:
            yield "magnitude", update.magnitude
