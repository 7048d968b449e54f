"""Nemotron Omni in Megatron-Bridge, behind the prompts that the other engines have."""

import atexit
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from avlm.checkpoints.megatron.index import Iteration
from avlm.checkpoints.weight_map import WeightMap
from avlm.config.parallelism import Split, choose_split, wants_split
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.engine.jobs import Engine
from avlm.errors import ExitStatus, RefusedError
from avlm.families.generation_options import generate_only_option
from avlm.families.loaded import LoadedModel, Placement, bytes_of
from avlm.families.omni import names, setup
from avlm.families.omni.audio_scale import audio_details
from avlm.families.omni.bridge.adapter import check_adapter
from avlm.families.omni.bridge.engine import MegatronEngine, follow
from avlm.families.omni.bridge.locate import find_bridge, import_bridge
from avlm.families.omni.model import allocate_model, describe_model
from avlm.families.omni.positions import position_details, stretched_by
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.omni.weights import plan_weights
from avlm.families.sources import ModelSources


def load(spec: ModelSpec, sources: ModelSources, placement: Placement) -> LoadedModel:
    base, adapter, replica = _base_of(spec, sources), sources.megatron_adapter, placement.replica
    if spec.execution.reproducible:
        raise RefusedError(
            f"{spec.cite('reproducible')}, but Megatron adds up its experts' outputs in an order that changes "
            "from run to run; unset it, or use engine fast"
        )
    twin, processor, video = describe_model(spec, sources, placement.dtype)
    if video.temporal_size == 1:
        raise RefusedError(f"{spec.cite('engine')} doesn't run models of temporal size 1; use engine fast")
    config = twin.config
    split = choose_split(spec.execution, config.text_config, replica.size, replica.rank)
    if option := generate_only_option(vars(twin.generation_config)):
        raise RefusedError(f"the model's generation config sets {option}, which only engine plain knows")
    prompter = OmniPrompter(spec, twin, processor, raw_frames=placement.is_dry)
    details = video.details | audio_details(spec, sources) | _check_files(sources, config, twin, split)
    details |= position_details(stretches := stretched_by(spec, sources))
    details |= {"split": str(split)} if wants_split(spec.execution) else {}
    if placement.is_dry:
        share = allocate_model(config, video.temporal_size, placement, split)
        return LoadedModel(prompter, _never_started, details | _look_for_bridge(), weight_bytes=bytes_of(share))

    details["Megatron"] = import_bridge()
    _require_megatrons_device(spec, placement.device)
    from avlm.families.omni.bridge.model import build_model
    from avlm.families.omni.bridge.runner import OmniRunner

    with _as_megatrons_world(placement, split):
        model = build_model(base, adapter, split, placement.dtype, spec.weights.vision_projector_activation)
    # An untrained base from Bridge 0.5 has true, and an adapter may differ from its base.
    model.vision_model.interpolate_only_cpe = bool(stretches)
    if config.audio_config:
        setup.scale_audio_input(model, config.audio_config.scale_input)
    runner = OmniRunner(model, config.text_config.vocab_size, placement.device)
    start_engine = partial(MegatronEngine, runner, replica)
    return LoadedModel(prompter, start_engine, details, start_follower=lambda: partial(follow, runner, replica))


def _base_of(spec: ModelSpec, sources: ModelSources) -> Iteration:
    if sources.checkpoint.megatron is None or (sources.adapter and sources.megatron_adapter is None):
        key = "adapter_path" if sources.checkpoint.megatron else "model_path"
        raise RefusedError(f"engine megatron runs what Megatron-Bridge saved, which {spec.cite(key)} is not")
    return sources.checkpoint.megatron


def _check_files(sources: ModelSources, config: Any, twin: Any, split: Split) -> dict[str, str]:
    """Bridge would notice neither a config that describes another model, nor a tensor with a part missing."""
    base = replace(sources, adapter=None, megatron_adapter=None)
    details = plan_weights(base, config, WeightMap(twin, names.model_names)).details
    if adapter := sources.megatron_adapter:
        check_adapter(adapter, config, split)
        details |= {"adapter format": f"Megatron {adapter.format}", "adapter": "live, not merged"}
    return details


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
