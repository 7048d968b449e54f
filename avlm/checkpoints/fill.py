"""Streams stored tensors into a model, merging an adapter on the way."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from avlm.checkpoints.lora import Edits, read_adapter
from avlm.checkpoints.stored import StoredTensor
from avlm.checkpoints.weight_map import Place, Rename, WeightMap, same_name
from avlm.errors import RefusedError, list_names
from avlm.progress import Progress

READER_THREADS = 8


def match_tensors(
    weights: WeightMap, stored: Mapping[str, StoredTensor], unused: re.Pattern[str], optional: re.Pattern[str]
) -> dict[str, list[Place]]:
    """Each stored tensor's places. Reads no data, so a checkpoint that doesn't fit is refused at once."""
    places = {name: weights.places(name, tensor.shape) for name, tensor in stored.items() if not unused.search(name)}
    filled: dict[str, str] = {}
    for name, found in places.items():
        for place in found:
            if filled.setdefault(place.target, name) != name:
                raise RefusedError(f"the checkpoint holds {place.target} twice: as {filled[place.target]} and {name}")
    require_exact_fit(
        strays=[name for name, found in places.items() if not found],
        unfilled=[target for target in weights.targets if target not in filled and not optional.search(target)],
    )
    return places


def require_exact_fit(strays: list[str], unfilled: list[str]) -> None:
    problems = []
    if strays:
        problems.append(f"the model has no place for these tensors of the checkpoint: {list_names(strays)}")
    if unfilled:
        problems.append(f"the checkpoint has nothing for these weights of the model: {list_names(unfilled)}")
    if problems:
        raise RefusedError("\n".join(problems))


def fill(weights: WeightMap, stored: Mapping[str, StoredTensor], places: dict[str, list[Place]], edits: Edits) -> None:
    def copy(name: str) -> None:
        tensor = stored[name].read()
        for place in places[name]:
            edits.write(place.target, place.cut(tensor), weights.targets[place.target])

    pool = ThreadPoolExecutor(READER_THREADS)
    try:
        with Progress("loading", len(places), "tensors") as progress:
            for _ in pool.map(copy, places):
                progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    for name in edits.targets - {place.target for found in places.values() for place in found}:
        edits.write(name, weights.targets[name], weights.targets[name])


def merge_into_loaded(model: torch.nn.Module, adapter: Path, rename: Rename = same_name) -> int:
    """Merges an adapter into a model that someone else loaded. Returns how many tensors changed."""
    edits = read_adapter(adapter, WeightMap(model, rename))
    # A head tied to the embeddings gets its own copy, or editing one would change both.
    names_by_tensor: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_tensor.setdefault(id(parameter), []).append(name)
    for names in names_by_tensor.values():
        for name in edits.targets.intersection(names) if len(names) > 1 else ():
            module, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(module), leaf, torch.nn.Parameter(model.get_parameter(name).detach().clone()))
    targets = WeightMap(model).targets
    for name in edits.targets:
        edits.write(name, targets[name], targets[name])
    return len(edits.targets)
