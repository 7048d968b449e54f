"""Adapters written by PEFT or NeMo AutoModel, as edits to a model's weights: LoRA factors, and whole tensors."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from avlm.checkpoints.automodel import PEFT_CONFIG
from avlm.checkpoints.edits import Edits, LowRank, Values, as_tensor
from avlm.checkpoints.hf_tensors import open_pickled_tensors, open_tensors
from avlm.checkpoints.locate import ADAPTER_CONFIG, adapter_weights, read_json
from avlm.checkpoints.stored import StoredTensor
from avlm.checkpoints.vocabulary import MERGE_FIRST
from avlm.checkpoints.weight_map import WeightMap, require_plain_numbers
from avlm.errors import RefusedError, list_names

_PART = re.compile(r"(.+)\.lora_(?:(A|B)\.weight|(embedding_[AB])|(magnitude)(?:_vector)?(?:\.weight)?)")
# AutoModel 0.5 and 0.6 stack the routed experts' factors, each transposed.
_STACKED_EXPERTS = re.compile(r"(.+\.experts)\.lora_(gate_and_up|down)_(A|B)")
_PROJECTIONS = {"gate_and_up": "up_proj", "down": "down_proj"}
_ROUTED_EXPERT = re.compile(r"\.experts\.\d+\.")
# With any of these, the adapter is more than a sum that can be folded into the base weights.
_UNMERGEABLE_OPTIONS = (
    "alora_invocation_tokens", "arrow_config", "ensure_weight_tying", "fan_in_fan_out", "kasa_config",
    "layer_replication", "lora_bias", "trainable_token_indices", "use_bdlora", "use_qalora",
)  # fmt: skip
# Other initialisations, such as PiSSA, alter the base model before training.
_HARMLESS_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
_ROW_FOR_EACH_TOKEN = re.compile(r"(^|\.)(embeddings|embed_tokens|lm_head)\.weight$")


def read_adapter(folder: Path, weights: WeightMap, unused: re.Pattern[str] | None, beside: Sequence[Path]) -> Edits:
    """Every tensor but the unused finds its place in the model, or the adapter is refused.

    `beside` are files of whole weights that were trained with it.
    """
    config = _read_config(folder / ADAPTER_CONFIG)
    config["moe_rank_scaling"] = read_json(folder / PEFT_CONFIG).get("moe_rank_scaling")
    edits, strays = Edits(), []
    modules: dict[str, dict[str, Values]] = {}
    for name, stored in _tensors_in(own := adapter_weights(folder), unused):
        if match := _PART.fullmatch(name):
            require_plain_numbers(stored)
            modules.setdefault(match[1], {})[match[2] or match[3] or match[4]] = stored
        elif (match := _STACKED_EXPERTS.fullmatch(name)) and len(stored.shape) == 3:
            require_plain_numbers(stored)
            for expert, factor in enumerate(stored.read()):
                modules.setdefault(f"{match[1]}.{expert}.{_PROJECTIONS[match[2]]}", {})[match[3]] = factor.T
        elif whole := _replacements(own, name, stored, weights):  # modules_to_save, and biases
            edits.replacements.update(whole)
        else:
            strays.append(stored.name)
    for path in beside:
        _add_whole_weights(edits, path, weights, unused)

    for module, parts in modules.items():
        updates = dict(_module_updates(module, parts, config, weights))
        if not updates:
            strays.append(f"{module}.lora_*")
        if twice := sorted(updates.keys() & edits.updates.keys()):
            raise RefusedError(f"the adapter in {folder} changes {list_names(twice)} twice")
        edits.updates |= updates
    edits.require_usable(folder, strays)
    if not edits.targets:
        raise RefusedError(f"{own} holds no tensors that the model uses")
    return edits


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise RefusedError(f"{path}: peft_type is {config['peft_type']}, and only LORA can be merged")
    unmergeable = [option for option in _UNMERGEABLE_OPTIONS if config.get(option)]
    if config.get("init_lora_weights") not in _HARMLESS_INITIALISATIONS:
        unmergeable.append("init_lora_weights")
    if unmergeable:
        raise RefusedError(
            f"{path}: an adapter with {unmergeable[0]} = {config[unmergeable[0]]} can't be merged here; "
            "merge it with PEFT and give the result as model_path"
        )
    if missing := [key for key in ("r", "lora_alpha") if not isinstance(config.get(key), int | float)]:
        raise RefusedError(f"{path} lacks a number for {' and '.join(missing)}")
    for option in ("rank_pattern", "alpha_pattern"):
        for pattern in config.get(option) or ():
            try:
                re.compile(pattern)
            except re.error as error:
                raise RefusedError(f"{path}: {pattern!r} in {option} is not a regular expression: {error}") from None
    return config


def _module_updates(
    module: str, parts: dict[str, Values], config: dict[str, Any], weights: WeightMap
) -> Iterator[tuple[str, LowRank]]:
    transposed = "embedding_A" in parts
    needed = ["embedding_A", "embedding_B"] if transposed else ["A", "B"]
    if missing := [part for part in (*needed, *(["magnitude"] if config.get("use_dora") else [])) if part not in parts]:
        raise RefusedError(f"the adapter lacks {module}.lora_{missing[0]}")
    a, b = (parts[part] for part in needed)

    module, depth = module.replace(".base_layer", ""), module.count(".base_layer")
    if depth < len(stacks := _targeted_stacks(module, config, weights)):
        stack = stacks[-1 - depth]
        experts = len(weights.stacks[weights.rename(stack)[0]])
        scale = _scale(config, stack, a, b, experts)
        places = weights.places(stack, (experts, b.shape[0], a.shape[1]))
        each_a, each_b = as_tensor(a).unflatten(0, (experts, -1)), as_tensor(b).unflatten(1, (-1, experts))
        for expert, place in enumerate(places):
            yield place.target, LowRank(each_a[expert], each_b[..., expert], scale)
        return

    magnitude = as_tensor(parts["magnitude"]) if "magnitude" in parts else None
    update = LowRank(a, b, _scale(config, module, a, b), magnitude, transposed)
    if magnitude is not None and magnitude.numel() != b.shape[0]:
        raise RefusedError(f"{module}.lora_magnitude has {magnitude.numel()} entries for {b.shape[0]} outputs")
    for place in weights.places(f"{module}.weight", update.weight_shape):
        yield place.target, update.rows(place.rows)


def _targeted_stacks(module: str, config: dict[str, Any], weights: WeightMap) -> list[str]:
    """PEFT wraps a module once for each targeted parameter, in the module's order, and saves only the nesting."""
    owner = weights.rename(f"{module}.")[0]
    names = [f"{module}.{stack.removeprefix(owner)}" for stack in weights.stacks if stack.startswith(owner)]
    targeted = tuple(f".{target}" for target in config.get("target_parameters") or ())
    return [name for name in names if f".{name}".endswith(targeted)]


def _scale(config: dict[str, Any], module: str, a: Values, b: Values, experts: int = 1) -> float:
    rank = _by_pattern(config.get("rank_pattern"), module, config["r"])
    if config["moe_rank_scaling"] and _ROUTED_EXPERT.search(module):
        rank = a.shape[0]  # AutoModel divides the rank by the experts a token, and records only the undivided one
    if min(len(a.shape), len(b.shape)) < 2 or not a.shape[0] == b.shape[1] == rank * experts:
        shapes = f"lora_A is {list(a.shape)} and lora_B is {list(b.shape)}"
        raise RefusedError(f"{module}: {shapes}, but {ADAPTER_CONFIG} says rank {rank}")
    alpha = _by_pattern(config.get("alpha_pattern"), module, config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _by_pattern(patterns: dict[str, float] | None, module: str, default: float) -> float:
    """PEFT's rule: the first key that, as a regular expression, matches the last parts of the module's name."""
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _tensors_in(path: Path, unused: re.Pattern[str] | None) -> Iterator[tuple[str, StoredTensor]]:
    """Those of an adapter's file, by their names without PEFT's prefix."""
    tensors = open_tensors([path]) if path.suffix == ".safetensors" else open_pickled_tensors(path)
    for key, tensor in tensors.items():
        name = key.removeprefix("base_model.model.")
        if not (unused and unused.search(name)):
            yield name, tensor


def _replacements(path: Path, name: str, tensor: StoredTensor, weights: WeightMap) -> dict[str, StoredTensor]:
    """By target. Empty if the model has no place for the tensor."""
    name = name.replace(".base_layer", "")
    target = weights.targets.get(weights.rename(name)[0])
    needed = tuple(target.shape) if target is not None and _ROW_FOR_EACH_TOKEN.search(name) else tensor.shape
    if needed != tensor.shape and needed[1:] == tensor.shape[1:]:
        change = "grew" if tensor.shape > needed else "shrank"
        problem = f"the adapter {change} the vocabulary from {needed[0]:,} to {tensor.shape[0]:,} tokens, in {name}"
        raise RefusedError(f"{path}: {problem}. {MERGE_FIRST}")
    try:
        return weights.cut(tensor, weights.places(name, tensor.shape))
    except RefusedError as error:
        raise RefusedError(f"{path}: {error}") from None


def _add_whole_weights(edits: Edits, path: Path, weights: WeightMap, unused: re.Pattern[str] | None) -> None:
    """From a file that training saved beside the adapter."""
    strays = []
    for name, tensor in _tensors_in(path, unused):
        if not (parts := _replacements(path, name, tensor, weights)):
            strays.append(tensor.name)
        for target, part in parts.items():
            first = edits.replacements.setdefault(target, part)
            if first is not part and not first.read().equal(part.read()):
                raise RefusedError(f"{path} holds {name}, and another file of the adapter has other values for it")
    if strays:
        raise RefusedError(f"the model has no place for these tensors of {path}: {list_names(strays)}")
