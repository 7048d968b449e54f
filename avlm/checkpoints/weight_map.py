"""Where in a model each stored tensor belongs."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from avlm.checkpoints.stored import StoredTensor
from avlm.errors import RefusedError

Rename = Callable[[str], list[str]]  # from a stored tensor's name to the model's names for its parts
_STACK_OF_SCALES = re.compile(r"(.+_proj)_(weight_scale|weight_scale_2|input_scale)")


def same_name(name: str) -> list[str]:
    return [name]


def require_plain_numbers(tensor: StoredTensor) -> None:
    """torch would convert FP8 or integer codes without a word, and without their scales."""
    if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
        raise RefusedError(f"{tensor.name} is {tensor.dtype}; this tensor can't be loaded quantised")


class Place(NamedTuple):
    """A weight of the model that a stored tensor, or a part of it, fills."""

    target: str
    rows: slice | None = None  # the rows of the stored tensor that go there; None for all of them
    expert: int | None = None  # or its index in a stack of experts


class WeightMap:
    """A model's weights as named targets. Each expert of a stack is a target of its own, as on the hub."""

    def __init__(self, model: torch.nn.Module, rename: Rename = same_name) -> None:
        self.rename = rename
        self.targets: dict[str, torch.Tensor] = {}
        self.stacks: dict[str, list[str]] = {}
        for name, tensor in model.state_dict().items():
            module, _, leaf = name.rpartition(".")
            scales = _STACK_OF_SCALES.fullmatch(leaf)
            if module.endswith("experts") and (scales or tensor.ndim == 3):
                matrix, part = scales.groups() if scales else (leaf, "weight")
                self.stacks[name] = [f"{module}.{expert}.{matrix}.{part}" for expert in range(len(tensor))]
                self.targets.update(zip(self.stacks[name], tensor, strict=True))
            else:
                self.targets[name] = tensor

    def places(self, stored_name: str, shape: tuple[int, ...]) -> list[Place]:
        """Empty if the model has no such tensor. A tensor of the wrong shape is refused."""
        names = self.rename(stored_name)
        if names[0] in self.stacks:
            experts = self.stacks[names[0]]
            places = [Place(target, expert=expert) for expert, target in enumerate(experts)]
            expected = (len(experts), *self.targets[experts[0]].shape)
        elif not all(name in self.targets for name in names):
            return []
        elif len(names) == 1:
            places, expected = [Place(names[0])], tuple(self.targets[names[0]].shape)
        else:
            height, *rest = self.targets[names[0]].shape
            places = [Place(name, slice(part * height, (part + 1) * height)) for part, name in enumerate(names)]
            expected = (len(names) * height, *rest)
        if shape != expected:
            raise RefusedError(
                f"{stored_name} has the shape {list(shape)}, but the model's config needs {list(expected)}"
            )
        return places

    def cut(self, tensor: StoredTensor, places: list[Place]) -> dict[str, StoredTensor]:
        """The stored tensor's part for each of its places, by target."""
        if not places:
            return {}
        if self.targets[places[0].target].is_floating_point():
            require_plain_numbers(tensor)
        if places[0].expert is not None:
            return {place.target: part for place, part in zip(places, tensor.unbind(), strict=True)}
        return {place.target: tensor[place.rows or ()] for place in places}
