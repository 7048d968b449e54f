"""The tensors of a row's media in one mapping, as a `ClipJob` holds them. One medium alone has the plain names."""

from collections.abc import Iterable, Mapping

import torch

Tensors = dict[str, torch.Tensor]


def together(media: Iterable[Tensors]) -> Tensors:
    return {
        f"{name}/{number}" if number else name: tensor
        for number, medium in enumerate(media)
        for name, tensor in medium.items()
    }


def apart(tensors: Mapping[str, torch.Tensor]) -> list[Tensors]:
    """The inverse of `together`."""
    media: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        name, _, number = key.partition("/")
        media.setdefault(number, {})[name] = tensor
    return list(media.values())


def sound_tokens(mask: torch.Tensor, subsampling_factor: int) -> int:
    """A row's sounds are padded to its longest, and the padding has no placeholders."""
    return int(mask.sum()) // subsampling_factor + 1
