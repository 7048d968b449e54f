"""Loads Nemotron Omni from Hugging Face or Megatron files: a base, an SFT checkpoint, or a base with an adapter."""

from typing import Any

import torch
from accelerate import init_empty_weights
from transformers.models.nemotron_h_omni import NemotronH_Omni_Reasoning_V3

from avlm.checkpoints import omni_names
from avlm.checkpoints.fill import Copy, fill
from avlm.checkpoints.weight_map import WeightMap
from avlm.config.settings import Settings
from avlm.engine.hybrid.encoders import OmniEncoder
from avlm.engine.hybrid.runner import HybridRunner
from avlm.engine.hybrid.sizing import Sizing
from avlm.engine.hybrid.stack import LayerStack, why_unsupported
from avlm.engine.jobs import Engine
from avlm.engine.scheduler import Scheduler
from avlm.errors import RefusedError
from avlm.inference.common.models import omni_remote_code, omni_setup
from avlm.inference.common.models.base import LoadedModel, Placement, decoding_for, plain_engine, runs_plain
from avlm.inference.common.models.omni_prompts import OmniPrompter
from avlm.inference.common.models.omni_weights import plan_weights
from avlm.inference.common.models.sources import ModelSources

REPRODUCIBLE_ROWS = 32  # free memory must not decide which rows share a pass
ROUTER_WEIGHTS = ("mixer.gate.weight", "e_score_correction_bias")  # float32 in any dtype, as in transformers


def load(settings: Settings, sources: ModelSources, placement: Placement) -> LoadedModel:
    video = omni_setup.read_video_settings(sources)
    details = video.details
    if settings.trust_remote_code:
        return omni_remote_code.load(settings, sources, placement, video, details)

    config = omni_setup.build_config(sources.config_folder)
    processor = omni_setup.build_processor(sources, config, video)
    model = allocate_model(config, video.temporal_size, placement)
    model.generation_config = omni_setup.build_generation_config(sources, config, processor.tokenizer)
    loaded = assemble(settings, model, processor, details, placement)  # it may refuse a setting, so it comes first

    weight_map = WeightMap(model, omni_names.model_names)
    plan = plan_weights(sources, config, weight_map)
    fill([Copy(plan.weights[name], target) for name, target in weight_map.targets.items()])
    use_video_embedder(model, video.temporal_size)
    if settings.vision_projector_activation == "relu":
        model.multi_modal_projector.act = torch.nn.ReLU()
    details |= plan.details
    return loaded


def empty_model(config: Any, temporal_size: int, dtype: torch.dtype) -> Any:
    """transformers' own model, with its parameters on the meta device."""
    omni_setup.set_dtype(config, dtype)
    config.text_config.use_mamba_kernels = True  # false does nothing but print a warning
    config.vision_config.video_patch_dim = temporal_size * config.vision_config.patch_dim
    with init_empty_weights(include_buffers=False):
        return NemotronH_Omni_Reasoning_V3(config)


def allocate_model(config: Any, temporal_size: int, placement: Placement) -> Any:
    """The model on the device. Only the weights that a checkpoint may lack have values."""
    model = empty_model(config, temporal_size, placement.dtype)

    def dtype_of(name: str, tensor: torch.Tensor) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        return torch.float32 if name.endswith(ROUTER_WEIGHTS) else placement.dtype

    try:
        tensors = {
            name: torch.empty_like(tensor, device=placement.device, dtype=dtype_of(name, tensor))
            if tensor.is_meta
            else tensor.to(placement.device, dtype_of(name, tensor))
            for name, tensor in model.state_dict().items()
        }
    except torch.OutOfMemoryError:
        needed = sum(tensor.numel() for tensor in model.parameters()) * placement.dtype.itemsize / 2**30
        raise RefusedError(f"the weights take {needed:.1f} GiB, more than is free on {placement.device}") from None
    for name, tensor in tensors.items():
        if name.endswith("lambda1"):
            tensor.fill_(config.vision_config.layerscale_value)
    model.load_state_dict(tensors, assign=True)
    return model.to(placement.device).requires_grad_(False).eval()


def use_video_embedder(model: Any, temporal_size: int) -> None:
    """At temporal size 1 the tower takes a frame for an image, by its three channels. We never show it a real one."""
    if temporal_size == 1:
        embeddings = model.vision_model.embeddings
        embeddings.patch_projection = embeddings.video_patch_projection


def assemble(
    settings: Settings, model: Any, processor: Any, details: dict[str, str], placement: Placement | None = None
) -> LoadedModel:
    placement = placement or Placement(model.device, model.dtype)
    plain = runs_plain(settings, model, why_unsupported(model.config.text_config))
    prompter = OmniPrompter(settings, model, processor, raw_frames=not plain)

    def start_fast_engine() -> Engine:
        decoding = decoding_for(settings, model)
        encoder = OmniEncoder(model, processor.video_processor, prompter.frame_size)
        rows = settings.batch_size or (REPRODUCIBLE_ROWS if settings.reproducible else None)
        stack = LayerStack(model.language_model.model, placement.replica, Sizing(rows, placement.ranks_on_device))
        runner = HybridRunner(model.language_model, stack, encoder, decoding)
        return Scheduler(runner, decoding)

    return LoadedModel(prompter, plain_engine(settings, model) if plain else start_fast_engine, details)
