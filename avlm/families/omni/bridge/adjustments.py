"""All that we change in Megatron-Bridge 0.8.0 and megatron-core 0.21.0, each with its reason."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from megatron.bridge.models.nemotron_omni.nemotron_omni_provider import NEMOTRON_OMNI_EXPANDED_SEQUENCE_CONTRACT
from megatron.bridge.peft.canonical_lora import LoRALinearSplitQKV
from megatron.bridge.peft.dora_layers import DoRALinear
from megatron.bridge.training import checkpointing, model_load_save
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer.enums import AttnBackend

from avlm.checkpoints.megatron.index import Iteration

_WRAPPER_OF_0_5 = "llava_model."


def config_overrides(base: Iteration, dtype: torch.dtype) -> dict[str, Any]:
    """Beyond those of `load_megatron_model`, which turns off pipeline, context and sequence parallelism."""
    overrides = {
        # Bridge 0.8 has no argument for the dtype.
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        **dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), dtype),
        # Bridge 0.8 keeps training's limits on an expert's tokens, and would drop those beyond them.
        **dict.fromkeys(("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor")),
        "moe_pad_expert_input_to_capacity": False,
        # megatron-core 0.21 adds training's noise to the routing in eval mode too.
        **dict.fromkeys(("moe_input_jitter_eps", "moe_router_force_biased")),
        "moe_router_force_load_balancing": False,
        # Its FP8 and FP4 products need a multiple of 8 tokens, which a step is not. The weights are stored unquantised.
        **dict.fromkeys(("fp8", "fp4")),
        **dict.fromkeys(("fp8_param", "fp4_param"), False),
        **dict.fromkeys(("moe_router_padding_for_fp8", "moe_router_padding_for_quantization"), False),
        # Training's FSDP wrapper gave such a model its memory. Without it, loading would fill nothing.
        "init_model_with_meta_device": False,
        # Bridge 0.8 also keeps training's ways to go faster, which need more libraries or sequence parallelism.
        **dict.fromkeys(("moe_permute_fusion", "moe_router_fusion", "flash_decode"), False),
        "moe_token_dispatcher_type": "alltoall",
        "moe_shared_expert_overlap": False,
        "gradient_accumulation_fusion": False,
        "tp_comm_overlap": False,
    }
    if dtype == torch.float32:
        # Bridge saves `flash` by default. That has no float32, and megatron-core 0.21 then forbids all other backends.
        overrides["attention_backend"] = AttnBackend.auto
    if base.is_from_bridge_0_5:
        # Bridge 0.8 refuses a config from 0.5, whose model has the same weights inside one more module.
        overrides["nemotron_omni_contract"] = NEMOTRON_OMNI_EXPANDED_SEQUENCE_CONTRACT
    return overrides


def key_prefix(iteration: Iteration) -> str:
    """Bridge 0.8 doesn't look for tensors under the name of the module that 0.5 put around the model."""
    return _WRAPPER_OF_0_5 if iteration.is_from_bridge_0_5 else ""


def fsdp_name(name: str, iteration: Iteration) -> str:
    """megatron-core 0.21 renamed the convolution's parameters, and maps the old names only for torch_dist."""
    name = name.replace(".conv1d_", ".conv1d.") if iteration.is_from_bridge_0_5 else name
    return key_prefix(iteration) + name


def peft_options(saved: dict[str, Any]) -> dict[str, Any]:
    """Bridge 0.8 can't take its own `canonical_mapping` back, and `lora_dtype` would overrule the run's dtype."""
    options = {key: value for key, value in saved.items() if key not in ("canonical_mapping", "lora_dtype")}
    for key in filter(saved.get, ("target_modules", "exclude_modules")):  # Bridge 0.5's name its wrapper too
        options[key] = [name.replace(_WRAPPER_OF_0_5, "") for name in saved[key]]
    return options


def add_adapter(model: Any, peft: Any) -> None:
    """As for training: for inference, Bridge 0.8 fails on a CanonicalLoRA that leaves out one of q, k and v."""
    peft([model], training=True)
    # megatron-core 0.21 makes a Mamba layer's state like its `in_proj.weight`, which Bridge 0.8's DoRA wrapper hides.
    DoRALinear.weight = property(lambda wrapper: wrapper.to_wrap.weight)
    LoRALinearSplitQKV._interleave_qkv = _interleave_own_heads
    mend_adapted_output_layer(model)


def mend_adapted_output_layer(model: Any) -> None:
    """For inference, megatron-core 0.21 reads its config and has it gather logits. Bridge 0.8's wrappers do neither."""
    layer = model.language_model.output_layer
    if not hasattr(layer, "to_wrap"):
        return
    project_own_share = layer.forward

    def project(hidden: torch.Tensor, **options: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        logits, bias = project_own_share(hidden, **options | {"runtime_gather_output": False})
        return gather_from_tensor_model_parallel_region(logits), bias

    layer.config, layer.forward = layer.to_wrap.config, project


def _interleave_own_heads(wrapper: Any, *qkv: torch.Tensor) -> torch.Tensor:
    """Bridge 0.8's CanonicalLoRA counts the heads of all ranks, which works only on a multiple of TP tokens."""
    groups = qkv[1].shape[-1] // wrapper.to_wrap.config.kv_channels
    return torch.cat([part.unflatten(-1, (groups, -1)) for part in qkv], -1).flatten(-2)


def build_without_weights(base: Iteration, overrides: dict[str, Any]) -> Any:
    """Bridge 0.8's `load_megatron_model` reads only torch_dist, and only prints what doesn't fit. We load after it."""
    saved = model_load_save.load_model_config(str(base.folder))
    for key in (key for key, value in overrides.items() if value is None):  # it would pass over most of these
        setattr(saved[0], key, None)
    with (
        patch.object(model_load_save, "load_model_config", return_value=saved),
        patch.object(checkpointing, "_load_model_weights_from_checkpoint"),
    ):
        return model_load_save.load_megatron_model(str(base.folder), mp_overrides=overrides)


@contextmanager
def asking_for(model: Any, choose: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    """Bridge 0.8 asks a torch_dist checkpoint for a fixed set of keys, which adapters and files from 0.5 lack."""
    describe_all = model.sharded_state_dict
    with patch.object(model, "sharded_state_dict", lambda **options: choose(describe_all(**options))):
        yield


def prepare_for_inference(model: Any, projector: str) -> None:
    if model.sound_model is not None:
        # Bridge 0.8 drops the embedding of the last, masked mel frame, for which the processor's prompt has a place.
        model.sound_model.config.sound_pad_to_clip_duration = True
    if projector == "relu":  # as stock Bridge 0.5 trained it; 0.8 has no setting for that
        model.vision_projection.encoder.activation_func = torch.nn.functional.relu
    # megatron-core 0.21 caches -exp(A_log) for decoding when it leaves training mode, so that must follow all loading.
    model.train()
    model.eval()
