"""Whether Bridge can run an adapter as it was trained. Needs no Megatron."""

from typing import Any

from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.checkpoints.megatron.index import Iteration
from avlm.config.parallelism import SIZE_KEYS, Split
from avlm.errors import RefusedError
from avlm.families.omni.megatron_files.adapter import adapter_kind, require_listed_tensors
from avlm.families.omni.megatron_files.layout import MegatronLayout
from avlm.families.omni.megatron_files.names import IN_ROUTED_EXPERTS, without_wrappers

_TP, _, _ETP = SIZE_KEYS
_MAGNITUDE = "weight_magnitude"


def check_adapter(adapter: Iteration, config: Any, split: Split) -> None:
    MegatronLayout(adapter, config)  # for its refusals
    kind = adapter_kind(adapter)
    require_listed_tensors(adapter, set(map(without_wrappers, open_chunks(adapter))))
    for key in ("alpha", "dim"):  # Bridge would take its default
        value = adapter.section("peft").get(key)
        if not isinstance(value, int | float) or value <= 0:
            raise RefusedError(f"{adapter.run_config_path} lacks a positive number for peft.{key}")
    _require_every_ranks_share(adapter)
    _require_a_faithful_split(adapter, kind, config, split)


def _require_every_ranks_share(adapter: Iteration) -> None:
    """As fsdp_dtensor, Bridge 0.8 saves one rank's share of some tensors, and would load that into all ranks."""
    if adapter.format != "fsdp_dtensor":
        return
    if any(len(entry.shape) > 2 for key, entry in adapter.weights.items() if IN_ROUTED_EXPERTS in key):
        raise RefusedError(
            f"{adapter.folder} has an adapter for each expert, which Bridge can't split over ranks as fsdp_dtensor: "
            "it keeps one rank's experts, and would give them to all. Train with ckpt_format torch_dist"
        )
    for key, magnitude in ((key, entry) for key, entry in adapter.weights.items() if key.endswith(_MAGNITUDE)):
        factor = adapter.weights.get(key.replace(_MAGNITUDE, "linear_out.weight"))
        if factor and magnitude.shape[:1] != factor.shape[:1]:
            raise RefusedError(
                f"{key} in {adapter.folder} has the shape {list(magnitude.shape)}, beside a factor of "
                f"{list(factor.shape)}: as fsdp_dtensor, Bridge keeps only one rank's DoRA magnitudes. "
                "Train with ckpt_format torch_dist, or with TP 1"
            )


def _require_a_faithful_split(adapter: Iteration, kind: str, config: Any, split: Split) -> None:
    """Bridge 0.8 computes these from each rank's share alone, so another split gives another model."""

    def adapts(*parts: str) -> bool:
        return any(part in key for key in adapter.weights for part in parts)

    if kind == "dora":
        _require_as_trained(adapter, "is DoRA", _TP, split.tp)
    if adapts(".adapter_up.", ".adapter_gate."):
        _require_as_trained(adapter, "adapts linear_fc1 in two halves", _TP, split.tp)
    if adapts(IN_ROUTED_EXPERTS):
        _require_as_trained(adapter, "adapts the routed experts", _ETP, split.etp)
    trained, kv_heads = adapter.saved_size(_TP), config.text_config.num_key_value_heads
    keeps_heads_whole = all(size in range(1, kv_heads + 1) for size in (trained, split.tp))
    if adapts(".adapter_q.", ".adapter_k.", ".adapter_v.") and not keeps_heads_whole:
        raise RefusedError(
            f"the adapter in {adapter.folder} adapts q, k and v apart, which Bridge gets wrong with more ranks than "
            f"the model's {kv_heads} KV heads. It was trained with {_TP} {trained}, and this run has {split.tp}"
        )


def _require_as_trained(adapter: Iteration, feature: str, key: str, size: int) -> None:
    trained = adapter.saved_size(key)
    if size != trained:
        raise RefusedError(
            f"the adapter in {adapter.folder} {feature}, so what Bridge computes depends on {key}. "
            f"It was trained with {trained}, and this run has {size}"
        )
