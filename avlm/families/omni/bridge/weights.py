"""Fills Megatron's model through Bridge's loaders, once every tensor is known to have its place."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge.training.checkpointing import _load_model_weights_from_checkpoint, load_fsdp_dtensor_checkpoint
from megatron.bridge.training.config import CheckpointConfig
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.dist_checkpointing.utils import add_prefix_for_sharding
from megatron.core.transformer.fsdp_dtensor_checkpoint import handle_experts_in_state_dict
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from avlm.checkpoints.megatron.index import Iteration
from avlm.errors import RefusedError, describe, list_names
from avlm.families.omni.bridge import adjustments
from avlm.families.omni.megatron_files.names import IN_ROUTED_EXPERTS

Shapes = dict[str, tuple[int, ...]]
_FSDP_PREFIX = "model.module."
_MAMBA_TENSOR = re.compile(r"(.*\.mixer)\.(in_proj(?:\.adapter\.linear_out)?\.weight|conv1d_weight|conv1d_bias)")


def load_weights(model: Any, iteration: Iteration) -> None:
    """A base must fill the whole model, and an adapter all of its adapter modules."""
    try:
        (_load_fsdp_dtensor if iteration.format == "fsdp_dtensor" else _load_torch_dist)(model, iteration)
    except CheckpointException as error:  # it is raised on every rank
        cause, _ = next(iter(error.failures.values()))
        raise RefusedError(f"Megatron can't read {iteration.folder}: {describe(cause)}") from None


def _is_wanted(name: str, keys: Iterable[str], iteration: Iteration) -> bool:
    """Beside its own modules, an adapter may hold anything that training changed, such as router biases."""
    if "_extra_state" in name:  # Transformer Engine's scales for FP8
        return False
    return not iteration.is_adapter or ".adapter." in name or any(key in iteration.weights for key in keys)


def _require_exact_fit(iteration: Iteration, own: Shapes) -> None:
    """Judges what all ranks of the replica ask for, so that all of them refuse or none does."""
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    needed = {key: shape for shapes in by_rank for key, shape in shapes.items()}
    stored = {key: entry.shape for key, entry in iteration.weights.items()}
    if missing := sorted(needed.keys() - stored.keys()):
        raise RefusedError(f"{iteration.folder} lacks {list_names(missing)}, which Megatron's model has")
    if strays := sorted(stored.keys() - needed.keys()):
        raise RefusedError(f"Megatron's model has no place for {list_names(strays)} of {iteration.folder}")
    if key := min((key for key in needed if needed[key] != stored[key]), default=None):
        found = f"{key} in {iteration.folder} has the shape {list(stored[key])}"
        raise RefusedError(f"{found}, but Megatron's model needs {list(needed[key])}")


def _load_torch_dist(model: Any, iteration: Iteration) -> None:
    with adjustments.asking_for(model, partial(_choose_sharded, iteration)):
        loaded = _load_model_weights_from_checkpoint(str(iteration.folder), [model], return_state_dict=True)
    targets = model.state_dict()
    for name, tensor in loaded["model"].items():
        targets[name].copy_(tensor)


def _choose_sharded(iteration: Iteration, sharded: dict[str, Any]) -> dict[str, Any]:
    add_prefix_for_sharding(sharded, adjustments.key_prefix(iteration))
    chosen: dict[str, Any] = {}
    shapes: Shapes = {}
    for name, tensor in sharded.items():
        parts = list(nested_values(tensor.build())) if isinstance(tensor, ShardedTensorFactory) else [tensor]
        if _is_wanted(name, [part.key for part in parts], iteration):
            chosen[name] = tensor
            shapes |= {part.key: tuple(part.global_shape) for part in parts}
    _require_exact_fit(iteration, shapes)
    return chosen


def _load_fsdp_dtensor(model: Any, iteration: Iteration) -> None:
    """Bridge's loader takes the tensors of an FSDP wrapper. These stand for them, and share the model's memory."""
    request: dict[str, torch.Tensor] = {}
    mamba: list[tuple[torch.Tensor, list[torch.Tensor], list[int]]] = []  # these are read whole, and cut after
    groups = parallel_state.get_tensor_model_parallel_group(), parallel_state.get_expert_tensor_parallel_group()
    tp, etp = (DeviceMesh.from_group(group, next(model.parameters()).device.type) for group in groups)
    for name, target in model.state_dict().items():
        key = _FSDP_PREFIX + adjustments.fsdp_name(name, iteration)
        if not _is_wanted(name, [key], iteration):
            continue
        if match := _MAMBA_TENSOR.fullmatch(name):
            heights = _section_heights(model.get_submodule(match[1]), match[2])
            parts = {f"{key}.{section}": height for section, height in heights.items()}
            if not parts.keys() <= iteration.weights.keys():
                parts = {key: sum(heights.values())}
            wholes = {part: target.new_empty(height, *target.shape[1:], device="cpu") for part, height in parts.items()}
            mamba.append((target, list(wholes.values()), list(heights.values())))
            request |= wholes
        else:
            request[key] = _as_share(target, iteration.weights.get(key), etp if IN_ROUTED_EXPERTS in name else tp)
    numbered = handle_experts_in_state_dict(request, model.config.num_moe_experts)
    _require_exact_fit(iteration, {key: tuple(tensor.shape) for key, tensor in numbered.items()})

    state = {"model": {key.removeprefix("model."): tensor for key, tensor in request.items()}, "_model": [model]}
    folder, strictly = str(iteration.folder), CheckpointConfig(strict_fsdp_dtensor_load=True)
    load_fsdp_dtensor_checkpoint(folder, strictly, False, state, None, checkpoint_path_override=folder)
    for target, stored, sections in mamba:
        target.copy_(_own_rows(stored if len(stored) > 1 else _unfused(stored[0], sections, iteration)))


def _as_share(target: torch.Tensor, stored: Any, mesh: DeviceMesh) -> torch.Tensor:
    """A tensor that is stored larger by the size of its group, along one axis, is split along that axis."""
    for axis in range(target.dim()) if stored and mesh.size() > 1 else ():
        if stored.shape == (*target.shape[:axis], target.shape[axis] * mesh.size(), *target.shape[axis + 1 :]):
            return DTensor.from_local(target, mesh, [Shard(axis)])
    return target


def _section_heights(mixer: Any, tensor: str) -> Mapping[str, int]:
    state = mixer.ngroups * mixer.d_state
    convolved = {"x": mixer.d_inner, "B": state, "C": state}
    return {"z": mixer.d_inner, **convolved, "dt": mixer.nheads} if tensor.startswith("in_proj") else convolved


def _unfused(whole: torch.Tensor, heights: list[int], iteration: Iteration) -> list[torch.Tensor]:
    """Bridge would cut a fused tensor as if TP had not changed."""
    ranks = iteration.ranks_in_fused(heights)
    by_rank = [share.split([height // ranks for height in heights]) for share in whole.chunk(ranks)]
    return [torch.cat(section) for section in zip(*by_rank, strict=True)]


def _own_rows(sections: list[torch.Tensor]) -> torch.Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    return torch.cat([section.chunk(group.size())[group.rank()] for section in sections])
