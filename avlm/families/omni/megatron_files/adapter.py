"""Megatron-Bridge's LoRA adapters, as edits to a model's weights."""

import re
from collections.abc import Iterator
from typing import Any

from avlm.checkpoints.edits import Edits, LowRank
from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.checkpoints.megatron.index import RUN_CONFIG, Iteration
from avlm.checkpoints.stored import StoredTensor
from avlm.checkpoints.weight_map import WeightMap
from avlm.errors import RefusedError, list_names
from avlm.families.omni import names
from avlm.families.omni.megatron_files.layout import ROUTED_EXPERTS, MegatronLayout, Named
from avlm.families.omni.megatron_files.names import IN_ROUTED_EXPERTS, hub_name, without_wrappers

# By class, as Bridge's `create_peft` names them. VLMLoRA differs from LoRA only in what it freezes.
_KINDS = {"LoRA": "lora", "VLMLoRA": "lora", "CanonicalLoRA": "canonical_lora", "DoRA": "dora"}
_FACTOR = re.compile(r"(.+)\.adapter\.linear_(in|out)(\.weight(?:\.\w+)?)")
_MAMBA_SECTION = re.compile(r"\.(z|x|B|C|dt)$")
_BATCH_NORM_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")  # fsdp_dtensor never saves them


def read_bridge_adapter(iteration: Iteration, config: Any, weights: WeightMap) -> Edits:
    """Every tensor of the adapter finds its place in the model, or the adapter is refused."""
    alpha, layout = _read_alpha(iteration), MegatronLayout(iteration, config)
    factors: dict[str, list[Named]] = {"in": [], "out": []}
    plain: list[Named] = []  # router biases and batch-norm statistics, which training changes too
    tensors = {without_wrappers(key): tensor for key, tensor in open_chunks(iteration).items()}
    require_listed_tensors(iteration, set(tensors))
    for key, tensor in tensors.items():
        if names.UNUSED.search(key):
            continue
        if factor := _FACTOR.fullmatch(key):
            factors[factor[2]] += _for_each_expert(factor[1] + factor[3], tensor, config.text_config.n_routed_experts)
        else:
            plain.append((key, tensor))

    edits, strays = Edits(), []
    for name, tensor in layout.to_hub(plain).items():
        places = weights.places(name, tensor.shape)
        edits.replacements.update(weights.cut(tensor, places))
        strays += [] if places else [tensor.name]
    inputs, outputs = layout.inputs_to_hub(factors["in"]), layout.to_hub(factors["out"])
    if lone := min(inputs.keys() ^ outputs.keys(), default=None):
        raise RefusedError(f"{iteration.folder} holds {(inputs | outputs)[lone].name}, but not its other factor")
    for name, b in outputs.items():
        a = inputs[name]
        if not len(a.shape) == len(b.shape) == 2 or not 0 < a.shape[0] == b.shape[1]:
            raise RefusedError(f"{a.name} is {list(a.shape)} and {b.name} is {list(b.shape)}, which don't multiply")
        update = LowRank(a, b, alpha / a.shape[0])  # not `dim`, which normalize_moe_lora lowers for experts
        places = weights.places(name, update.weight_shape)
        edits.updates.update({place.target: update.rows(place.rows) for place in places})
        strays += [] if places else [b.name]
    edits.require_usable(iteration.folder, sorted(set(strays)))
    return edits


def why_merging_is_inexact(iteration: Iteration) -> str | None:
    etp = iteration.saved_size("expert_tensor_parallel_size")
    if etp in (None, 1) or not any(IN_ROUTED_EXPERTS in key and ".adapter." in key for key in iteration.weights):
        return None
    return (
        f"{iteration.folder} adapts the routed experts and was trained at ETP {etp}, where Bridge 0.8 multiplies "
        "only each rank's share of the factors, so the merged model is not the trained one. "
        f"Run it with engine: megatron and expert_tensor_parallel_size: {etp}"
    )


def adapter_kind(adapter: Iteration) -> str:
    """Refuses one that no engine runs."""
    path, peft = adapter.run_config_path, adapter.section("peft")
    if (kind := _KINDS.get(str(peft.get("_target_")).rpartition(".")[2])) is None:
        raise RefusedError(f"{path}: the adapter is a {peft.get('_target_')}, and not {', '.join(_KINDS)}")
    if peft.get("experts_shared_outer_loras"):
        raise RefusedError(f"{path}: an adapter with experts_shared_outer_loras can't be loaded")
    return kind


def _read_alpha(iteration: Iteration) -> float:
    path, peft = iteration.run_config_path, iteration.section("peft")
    if not isinstance(peft.get("alpha"), int | float):
        raise RefusedError(f"{path} lacks a number for peft.alpha, so the adapter's scale is unknown")
    if adapter_kind(iteration) != "lora":
        raise RefusedError(
            f"{path}: the adapter is a {peft['_target_']}, and only plain LoRA can be merged; "
            "engine megatron runs DoRA and CanonicalLoRA unmerged"
        )
    return peft["alpha"]


def require_listed_tensors(iteration: Iteration, keys: set[str]) -> None:
    """Without this, a module whose trained tensors were lost would pass for one that was never trained."""
    stored = {hub_name(_MAMBA_SECTION.sub("", key)) for key in keys}
    lost = []
    for listed in sorted(iteration.section("peft").get("params_to_save") or ()):
        key = without_wrappers(listed).replace(".to_wrap.", ".")  # LoRA's wrapper is not part of a saved name
        if key.endswith(_BATCH_NORM_STATISTICS) or names.UNUSED.search(key):
            continue
        if not stored & {hub_name(key), hub_name(_stacked_name(key))}:
            lost.append(listed)
    if lost:
        raise RefusedError(
            f"{iteration.folder} lacks {list_names(lost)}, which its {RUN_CONFIG} lists as trained. fsdp_dtensor drops "
            "trained tensors that are not LoRA factors; freeze them, or train with ckpt_format torch_dist"
        )


def _stacked_name(key: str) -> str:
    """torch_dist saves all vision blocks as one tensor, and all routed experts as one."""
    key = re.sub(r"^(vision_model\.decoder\.layers)\.\d+", r"\1", key)
    return re.sub(r"\.experts\.(?:local_experts\.\d+\.)?(.*\D)\d*$", r".experts.experts.\1", key)


def _for_each_expert(key: str, factor: StoredTensor, experts: int) -> Iterator[Named]:
    routed = ROUTED_EXPERTS.fullmatch(key)
    if routed and len(factor.shape) == 2:  # one adapter that all experts share
        yield from ((f"{key}{expert}", factor) for expert in range(experts))
    elif routed and len(factor.shape) == 3 and factor.shape[0] < experts:
        raise RefusedError(
            f"{factor.name} holds {factor.shape[0]} of {experts} experts. Bridge loses the others when it saves an "
            "adapter for each expert as fsdp_dtensor with expert parallelism; train with ckpt_format torch_dist"
        )
    else:
        yield key, factor
