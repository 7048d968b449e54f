"""Loads Nemotron Omni from Hugging Face or Megatron files: a base, an SFT checkpoint, or a base with an adapter."""

from typing import Any, NamedTuple

import torch

from avlm.checkpoints.fill import Copy, fill
from avlm.checkpoints.weight_map import WeightMap
from avlm.config.parallelism import WHOLE, Split, choose_split, wants_split
from avlm.config.spec import ModelSpec
from avlm.engine.jobs import Engine, LogitsObserver
from avlm.engine.packed.runner import PackedRunner
from avlm.engine.packed.scheduler import Scheduler
from avlm.engine.packed.sharding import shards_of
from avlm.engine.packed.sizing import Sizing
from avlm.engine.packed.stack import LayerStack, state_bytes, why_unsupported, wrap_layers
from avlm.errors import RefusedError
from avlm.families.loaded import LoadedModel, Placement, bytes_of, on_plain_engine, runs_plain
from avlm.families.omni import names, remote_code, setup
from avlm.families.omni.audio_scale import audio_details
from avlm.families.omni.bridge import loader as bridge
from avlm.families.omni.model import allocate_model, describe_model, use_video_embedder
from avlm.families.omni.positions import position_details, stretch_positions, stretched_by
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.omni.towers import OmniEncoder
from avlm.families.omni.weights import plan_weights, require_exact_merge
from avlm.families.sources import ModelSources

REPRODUCIBLE_ROWS = 32


class _Resident(NamedTuple):
    """An allocated model, and all that it was built for besides the values of its weights."""

    model: Any
    build: dict[str, object]


def load(spec: ModelSpec, sources: ModelSources, placement: Placement) -> LoadedModel:
    if spec.execution.engine == "megatron":
        return bridge.load(spec, sources, placement)
    if spec.weights.trust_remote_code:
        return remote_code.load(spec, sources, placement)
    return _load_into(None, placement, spec, sources)


def _load_into(resident: _Resident | None, placement: Placement, spec: ModelSpec, sources: ModelSources) -> LoadedModel:
    """Without a resident model, it allocates one."""
    require_exact_merge(spec, sources)
    twin, processor, video = describe_model(spec, sources, placement.dtype)
    config, stretches = twin.config, stretched_by(spec, sources)
    split = choose_split(spec.execution, config.text_config, placement.replica.size, placement.replica.rank)
    plan = plan_weights(sources, config, WeightMap(twin, names.model_names))
    build = _describe_build(spec, twin, processor, bool(stretches))
    if resident and (changes := [name for name in build if build[name] != resident.build[name]]):
        raise RefusedError(f"the loaded model can't take these weights, as they need another {' and '.join(changes)}")
    model = resident.model if resident else allocate_model(config, video.temporal_size, placement, split)
    model.generation_config = twin.generation_config
    details = video.details | audio_details(spec, sources) | position_details(stretches)
    details |= plan.details | ({"split": str(split)} if wants_split(spec.execution) else {})
    loaded = assemble(spec, model, processor, details, placement, split)  # it may refuse, so before the long read
    if placement.is_dry:
        return loaded

    copies = [
        Copy(plan.weights[shard.source], target[shard.region], shard.source_region)
        for name, target in WeightMap(model).targets.items()
        for shard in shards_of(name, target.shape, config.text_config, split)
    ]
    fill(copies)
    use_video_embedder(model, video.temporal_size)
    if stretches and model.vision_model is not None:
        stretch_positions(model.vision_model.embeddings)
    if spec.weights.vision_projector_activation == "relu" and model.multi_modal_projector is not None:
        model.multi_modal_projector.act = torch.nn.ReLU()
    if config.audio_config:
        setup.scale_audio_input(model, config.audio_config.scale_input)
    return loaded


def _describe_build(spec: ModelSpec, twin: Any, processor: Any, stretches: bool) -> dict[str, object]:
    config = twin.config.to_dict()
    (config["audio_config"] or {}).pop("scale_input", None)  # set with the weights
    return {
        "config": config,
        "video processor": processor.video_processor.to_dict(),
        "vision tower": (stretches, spec.weights.vision_projector_activation),
        "engine": (spec.execution.model_dump(exclude={"sources"}), None),
        "model code": spec.weights.trust_remote_code,
    }


def assemble(
    spec: ModelSpec, model: Any, processor: Any, details: dict[str, str], placement: Placement, split: Split = WHOLE
) -> LoadedModel:
    plain = runs_plain(spec, model, why_unsupported(model.config.text_config))
    prompter = OmniPrompter(spec, model, processor, raw_frames=not plain or placement.is_dry)
    if plain:
        return on_plain_engine(model, prompter, details)

    backbone = model.language_model.model
    sizing = Sizing(spec.execution.rows_at_once(REPRODUCIBLE_ROWS), placement.ranks_on_device)

    def start_layers() -> LayerStack:
        placement.replica.connect(split)
        return LayerStack(backbone, placement.replica, sizing)

    def working_bytes(tokens: int) -> int:
        return sizing.least_free(*state_bytes(wrap_layers(backbone, placement.replica)), tokens)

    def start_engine(observer: LogitsObserver | None = None) -> Engine:
        encoder = OmniEncoder(model, processor.video_processor, prompter.frame_size)
        return Scheduler(PackedRunner(model.language_model, start_layers(), encoder, observer))

    return LoadedModel(prompter, start_engine, details, lambda: start_layers().follow, bytes_of(model), working_bytes)
