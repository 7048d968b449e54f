"""Nemotron Omni in Megatron-Bridge, behind the prompts that the other engines have."""

import atexit
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from avlm.checkpoints.megatron.index import Iteration
from avlm.config.parallelism import Split, choose_split, wants_split
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.engine.jobs import Engine
from avlm.errors import ExitStatus, RefusedError
from avlm.families.generation_options import generate_only_option
from avlm.families.loaded import LoadedModel, Placement, bytes_of
from avlm.families.omni import setup
from avlm.families.omni.audio_scale import audio_details
from avlm.families.omni.blueprint import Blueprint
from avlm.families.omni.bridge.adapter import check_adapter
from avlm.families.omni.bridge.engine import MegatronEngine, follow
from avlm.families.omni.bridge.locate import find_bridge, import_bridge
from avlm.families.omni.model import allocate_model
from avlm.families.omni.positions import position_details, stretched_by
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.sources import ModelSources


class _Run(NamedTuple):
    """A run whose settings and files have been checked."""

    config: Any
    split: Split
    prompter: OmniPrompter
    stretches_positions: bool
    details: dict[str, str]


def load(spec: ModelSpec, sources: ModelSources, placement: Placement) -> LoadedModel:
    blueprint, replica = Blueprint(placement.dtype), placement.replica
    first = _check_run(blueprint, placement, spec, sources)
    config, model = first.config, None
    if placement.is_dry:
        share = allocate_model(config, first.prompter.processor.video_temporal_patch_dim, placement, first.split)
        shared = LoadedModel(first.prompter, _never_started, _look_for_bridge(), weight_bytes=bytes_of(share))
    else:
        found = {"Megatron": import_bridge()}
        _require_megatrons_device(spec, placement.device)
        from avlm.families.omni.bridge.model import build_model
        from avlm.families.omni.bridge.runner import OmniRunner

        base, projector = _base_of(spec, sources), spec.weights.vision_projector_activation
        with _as_megatrons_world(placement, first.split):
            model = build_model(base, sources.megatron_adapter, first.split, placement.dtype, projector)
        runner = OmniRunner(model, config, placement.device)
        start_engine = partial(MegatronEngine, runner, replica)
        shared = LoadedModel(first.prompter, start_engine, found, lambda: partial(follow, runner, replica))

    def loaded_as(run: _Run) -> LoadedModel:
        apply = partial(_set_towers, model, run)
        return replace(
            shared, prompter=run.prompter, details=run.details | shared.details, variant=variant, apply=apply
        )

    def variant(spec: ModelSpec, sources: ModelSources) -> LoadedModel:
        return loaded_as(_check_run(blueprint, placement, spec, sources))

    _set_towers(model, first)
    return loaded_as(first)


def _check_run(blueprint: Blueprint, placement: Placement, spec: ModelSpec, sources: ModelSources) -> _Run:
    _base_of(spec, sources)
    if spec.execution.reproducible:
        raise RefusedError(
            f"{spec.cite('reproducible')}, but Megatron adds up its experts' outputs in an order that changes "
            "from run to run; unset it, or use engine fast"
        )
    twin, _, processor, video = description = blueprint.describe(spec, sources)
    if video.temporal_size == 1:
        raise RefusedError(f"{spec.cite('engine')} doesn't run models of temporal size 1; use engine fast")
    config = twin.config
    split = choose_split(spec.execution, config.text_config, placement.replica.size, placement.replica.rank)
    if option := generate_only_option(vars(twin.generation_config)):
        raise RefusedError(f"the model's generation config sets {option}, which only engine plain knows")
    prompter = OmniPrompter(spec, twin, processor, raw_frames=placement.is_dry)
    # Bridge would notice neither a config that describes another model, nor a tensor with a part missing.
    details = video.details | audio_details(spec, sources) | blueprint.base(sources, description).details
    if adapter := sources.megatron_adapter:
        check_adapter(adapter, config, split)
        details |= {"adapter format": f"Megatron {adapter.format}", "adapter": "live, not merged"}
    details |= position_details(stretches := stretched_by(spec, sources))
    details |= {"split": str(split)} if wants_split(spec.execution) else {}
    return _Run(config, split, prompter, bool(stretches), details)


def _set_towers(model: Any, run: _Run) -> None:
    """All that runs which share a load may differ in. A dry load has no model."""
    if model is None:
        return
    # An untrained base from Bridge 0.5 has true, and an adapter may differ from its base.
    model.vision_model.interpolate_only_cpe = run.stretches_positions
    if run.config.audio_config:
        setup.scale_audio_input(model, run.config.audio_config.scale_input)


def _base_of(spec: ModelSpec, sources: ModelSources) -> Iteration:
    if sources.checkpoint.megatron is None or (sources.adapter and sources.megatron_adapter is None):
        key = "adapter_path" if sources.checkpoint.megatron else "model_path"
        raise RefusedError(f"engine megatron runs what Megatron-Bridge saved, which {spec.cite(key)} is not")
    return sources.checkpoint.megatron


def _look_for_bridge() -> dict[str, str]:
    """On a login node, which need not have what the job's container has."""
    try:
        return {"Megatron": find_bridge()}
    except RefusedError as error:
        warn(f"in this Python, the run would be refused: {error}")
        return {}


def _never_started() -> Engine:
    raise AssertionError("a dry load has no engine")


def _require_megatrons_device(spec: ModelSpec, device: torch.device) -> None:
    """Megatron has no setting for it, and always takes torch's current GPU."""
    try:
        taken = torch.device(torch.cuda.current_device())
    except (AssertionError, RuntimeError):
        taken = None
    if taken != device:
        raise RefusedError(f"{spec.cite('engine')} needs a GPU, and this rank runs on {device}")


@contextmanager
def _as_megatrons_world(placement: Placement, split: Split) -> Iterator[None]:
    """Each replica is a world of its own, so no exchange of Megatron's makes one replica wait for another."""
    replica = placement.replica
    replica.connect(split)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if placement.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    try:
        yield
    except Exception as error:
        if replica.size == 1 or isinstance(error, RefusedError):  # all ranks refuse together
            raise
        traceback.print_exc()
        os._exit(ExitStatus.CRASHED)  # the others wait inside an exchange, where any orderly end would hang
