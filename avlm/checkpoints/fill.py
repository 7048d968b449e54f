"""Streams stored tensors into a model, merging an adapter on the way."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from avlm.checkpoints.edits import Weight
from avlm.checkpoints.stored import Region, StoredTensor
from avlm.checkpoints.weight_map import WeightMap
from avlm.errors import RefusedError, list_names
from avlm.progress import Progress

READER_THREADS = 8


class Copy(NamedTuple):
    """A weight on its way into a tensor of the model."""

    weight: Weight
    target: torch.Tensor
    region: Region = ()  # the part of the weight that the target is to hold

    def run(self) -> None:
        self.weight.copy_to(self.target, self.region)


def match_tensors(
    weights: WeightMap, stored: Mapping[str, StoredTensor], unused: re.Pattern[str], optional: re.Pattern[str]
) -> dict[str, StoredTensor]:
    """What is stored for each target. Reads no data, so a checkpoint that doesn't fit is refused at once."""
    matched: dict[str, StoredTensor] = {}
    strays = []
    for name, tensor in stored.items():
        if unused.search(name):
            continue
        parts = weights.cut(tensor, weights.places(name, tensor.shape))
        if not parts:
            strays.append(tensor.name)
        if target := min(parts.keys() & matched.keys(), default=None):
            raise RefusedError(f"the checkpoint holds {target} twice: as {matched[target].name} and {tensor.name}")
        matched |= parts
    unfilled = [target for target in weights.targets if target not in matched and not optional.search(target)]
    require_exact_fit(list(dict.fromkeys(strays)), unfilled)
    return matched


def require_exact_fit(strays: list[str], unfilled: list[str]) -> None:
    problems = []
    if strays:
        problems.append(f"the model has no place for these tensors of the checkpoint: {list_names(strays)}")
    if unfilled:
        problems.append(f"the checkpoint has nothing for these weights of the model: {list_names(unfilled)}")
    if problems:
        raise RefusedError("\n".join(problems))


def fill(copies: Sequence[Copy], action: str = "loading") -> None:
    pool = ThreadPoolExecutor(READER_THREADS)
    try:
        with Progress(action, len(copies), "tensors") as progress:
            for _ in pool.map(Copy.run, copies):
                progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
