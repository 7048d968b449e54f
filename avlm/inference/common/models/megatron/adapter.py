"""Which of Bridge's adapters a checkpoint holds, and whether it can run as it was trained. Needs no Megatron."""

from typing import Any

from avlm.checkpoints.megatron.adapter import require_listed_tensors
from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.checkpoints.megatron.index import RUN_CONFIG, Iteration
from avlm.checkpoints.megatron.layout import Layout
from avlm.checkpoints.megatron.names import without_wrappers
from avlm.config.parallelism import Split
from avlm.errors import RefusedError

# By class, as Bridge's `create_peft` names them. VLMLoRA differs from LoRA only in what it freezes.
_KINDS = {"LoRA": "lora", "VLMLoRA": "lora", "CanonicalLoRA": "canonical_lora", "DoRA": "dora"}


def adapter_kind(adapter: Iteration) -> str:
    target = adapter.section("peft").get("_target_")
    if (kind := _KINDS.get(str(target).rpartition(".")[2])) is None:
        raise RefusedError(f"{adapter.folder / RUN_CONFIG}: the adapter is a {target}, and not {', '.join(_KINDS)}")
    return kind


def check_adapter(adapter: Iteration, config: Any, split: Split) -> None:
    Layout(adapter, config)  # it refuses an adapter that was trained on another model
    require_listed_tensors(adapter, set(map(without_wrappers, open_chunks(adapter))))
    for key in ("alpha", "dim"):  # Bridge would take its default
        value = adapter.section("peft").get(key)
        if not isinstance(value, int | float) or value <= 0:
            raise RefusedError(f"{adapter.folder / RUN_CONFIG} lacks a positive number for peft.{key}")
    if adapter.section("peft").get("experts_shared_outer_loras"):
        raise RefusedError(f"{adapter.folder / RUN_CONFIG}: an adapter with experts_shared_outer_loras can't be loaded")
    routed = [entry for key, entry in adapter.weights.items() if ".mlp.experts." in key]
    if adapter.format == "fsdp_dtensor" and any(len(entry.shape) > 2 for entry in routed):
        raise RefusedError(
            f"{adapter.folder} has an adapter for each expert, which Bridge can't split over ranks as fsdp_dtensor: "
            "it keeps one rank's experts, and would give them to all. Train with ckpt_format torch_dist"
        )
    # In Bridge 0.8 these two are computed from each rank's share alone, so another split gives another model.
    if adapter_kind(adapter) == "dora":
        _require_as_trained(adapter, "is DoRA", "tensor_model_parallel_size", split.tp)
    if routed:
        _require_as_trained(adapter, "adapts the routed experts", "expert_tensor_parallel_size", split.etp)


def _require_as_trained(adapter: Iteration, feature: str, key: str, size: int) -> None:
    trained = adapter.saved_size(key)
    if size != trained:
        raise RefusedError(
            f"the adapter in {adapter.folder} {feature}, so what Bridge computes depends on {key}. "
            f"It was trained with {trained}, and this run has {size}"
        )
