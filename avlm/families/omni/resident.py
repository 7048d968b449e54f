"""The Nemotron Omni that a rank holds, which becomes each run's in turn."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from avlm.config.parallelism import WHOLE, Split, wants_split
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.engine.jobs import Engine, LogitsObserver
from avlm.engine.packed.runner import PackedRunner
from avlm.engine.packed.scheduler import Scheduler
from avlm.engine.packed.sharding import shards_of
from avlm.engine.packed.sizing import Sizing
from avlm.engine.packed.stack import LayerStack, state_bytes, why_unsupported, wrap_layers
from avlm.errors import RefusedError
from avlm.families.loaded import LoadedModel, Placement, bytes_of, on_plain_engine, runs_plain
from avlm.families.omni.arithmetic import arithmetic_details, why_dequantised
from avlm.families.omni.blueprint import Blueprint
from avlm.families.omni.conv_biases import fit_conv_biases
from avlm.families.omni.model import allocate_model, use_video_embedder
from avlm.families.omni.plain import OmniPlainEngine
from avlm.families.omni.positions import stretch_positions
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.omni.quantised_layers import stored_parts
from avlm.families.omni.setup import scale_audio_input
from avlm.families.omni.towers import OmniEncoder
from avlm.families.omni.variant import Variant, plan_variant
from avlm.families.sources import ModelSources
from avlm.families.switch import WeightSwitch

REPRODUCIBLE_ROWS, REPRODUCIBLE_KV_TOKENS = 32, 1 << 18


class Resident:
    """An allocated model, whole or one rank's share. Its weights have no values until `fill`."""

    prompter_class = OmniPrompter

    def __init__(self, blueprint: Blueprint, first: Variant, placement: Placement, split: Split = WHOLE) -> None:
        self._blueprint, self._placement, self._split = blueprint, placement, split
        config = first.description.twin.config
        obstacle = why_dequantised(first.is_packed, first.spec.execution, placement)
        self._formats = {} if obstacle else first.base.formats
        self._why_dequantised = None
        if first.base.quantised and not self._formats:
            self._why_dequantised = obstacle or "the engine runs none of the layers as they are stored"
        self._arithmetic = arithmetic_details(first.base, self._formats, self._why_dequantised, placement)
        try:
            self.model = allocate_model(config, first.description.video.temporal_size, placement, split, self._formats)
        except RefusedError as error:  # the weights are far larger than their files, and the user needs to know why
            if not self._why_dequantised:
                raise
            raise RefusedError(f"{error}. They are dequantised, as {self._why_dequantised}") from None
        self._switch = WeightSwitch(self.model, partial(shards_of, config=config.text_config, split=split))
        self._encoder = OmniEncoder(self.model)
        self._squared_relu = getattr(self.model.multi_modal_projector, "act", None)

    def fill(self, first: Variant) -> None:
        self._switch.fill(first.adapter, first.base.values | stored_parts(first.base.quantised, self._formats))

    def loaded_as(self, run: Variant) -> LoadedModel:
        spec, twin = run.spec, run.description.twin
        plain = runs_plain(spec, twin, why_unsupported(twin.config.text_config))
        raw_frames = not plain or self._placement.is_dry
        prompter = self.prompter_class(spec, twin, run.description.processor, raw_frames)
        details = run.details | self._arithmetic | ({"split": str(self._split)} if wants_split(spec.execution) else {})
        if cause := self._why_dequantised:
            problem = f"the weights are dequantised, as {cause}"
            warn(f"{problem}, so unlike a server this run rounds no activations", affects_scores=True)
        if plain:
            loaded = on_plain_engine(self.model, prompter, details, OmniPlainEngine)
        else:
            loaded = on_packed_engine(self.model, prompter, self._encoder, self._placement, self._split)
            loaded = replace(loaded, details=details, towers=run.towers)
        return replace(loaded, variant=self._variant, apply=partial(self._apply, run, prompter))

    def _variant(self, spec: ModelSpec, sources: ModelSources) -> LoadedModel:
        return self.loaded_as(plan_variant(self._blueprint, spec, sources))

    def _apply(self, run: Variant, prompter: OmniPrompter) -> None:
        """Sets everything that a run may set, since nothing is known of what the last call got done."""
        if self._placement.is_dry:
            return
        model, settings = self.model, run.settings
        fit_conv_biases(model, settings.has_conv_biases, self._switch)
        self._switch.apply(run.adapter, run.base.values)
        model.generation_config = run.description.twin.generation_config
        model.video_pruning_rate = run.spec.view.video_pruning_rate  # for the plain engine
        if self._split.rank > 0:  # it has no towers
            return
        use_video_embedder(model, run.description.video.temporal_size)
        stretch_positions(model.vision_model.embeddings, settings.stretches_positions)
        is_squared = settings.projector_activation == "relu2"
        model.multi_modal_projector.act = self._squared_relu if is_squared else torch.nn.ReLU()
        scale_audio_input(model, settings.scales_audio)
        self._encoder.see_as(prompter)


def on_packed_engine(
    model: Any, prompter: OmniPrompter, encoder: OmniEncoder, placement: Placement, split: Split = WHOLE
) -> LoadedModel:
    backbone = model.language_model.model
    sizing = Sizing(prompter.spec.execution.rows_at_once(REPRODUCIBLE_ROWS), placement.ranks_on_device)
    sizing = sizing.for_answers_of(prompter.sampling.max_new_tokens)
    if prompter.spec.execution.reproducible:  # or the free memory would decide where prompts are cut and rows wait
        sizing = replace(sizing.with_short_passes(), max_kv_tokens=REPRODUCIBLE_KV_TOKENS)

    def start_layers() -> LayerStack:
        placement.replica.connect(split)
        return LayerStack(backbone, placement.replica, sizing)

    def working_bytes(tokens: int) -> int:
        return sizing.least_free(*state_bytes(wrap_layers(backbone, placement.replica)), tokens)

    def start_engine(observer: LogitsObserver | None = None) -> Engine:
        return Scheduler(PackedRunner(model.language_model, start_layers(), encoder, observer))

    return LoadedModel(prompter, start_engine, {}, lambda: start_layers().follow, bytes_of(model), working_bytes)
