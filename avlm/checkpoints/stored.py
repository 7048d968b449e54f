"""The tensors of safetensors files, by name. Nothing is read until it is asked for."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from avlm.errors import RefusedError


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]


class _Piece(NamedTuple):
    """One rank's slice of a tensor."""

    offsets: tuple[int, ...]
    stored: StoredTensor

    @property
    def spans(self) -> list[range]:
        return [range(start, start + size) for start, size in zip(self.offsets, self.stored.shape, strict=True)]


def open_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """Whole tensors, also where NeMo AutoModel's ranks each saved a slice."""
    pieces: dict[str, dict[tuple[int, ...], _Piece]] = {}
    for path in files:
        try:
            file = safe_open(path, "pt")
            sharding = json.loads((file.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
        except (SafetensorError, OSError, ValueError) as error:
            raise RefusedError(f"{path} is damaged or half written: {error}") from None
        for name in file.keys():  # noqa: SIM118 (not a dict)
            stored = StoredTensor(tuple(file.get_slice(name).get_shape()), partial(file.get_tensor, name))
            if name in pieces and name not in sharding:
                raise RefusedError(f"{name} is stored twice, the second time in {path}")
            offsets = tuple(sharding[name]["saved_offsets"]) if name in sharding else (0,) * len(stored.shape)
            found = pieces.setdefault(name, {})
            if offsets not in found or math.prod(stored.shape):  # a rank's share may be empty, or a replica
                found[offsets] = _Piece(offsets, stored)
    return {name: _join(name, list(found.values())) for name, found in pieces.items()}


def _join(name: str, pieces: list[_Piece]) -> StoredTensor:
    pieces = [piece for piece in pieces if math.prod(piece.stored.shape)] or pieces[:1]
    if len(pieces) == 1 and not any(pieces[0].offsets):
        return pieces[0].stored
    spans = [piece.spans for piece in pieces]
    shape = tuple(max(span.stop for span in axis) for axis in zip(*spans, strict=True))
    overlap = any(
        all(a.start < b.stop and b.start < a.stop for a, b in zip(one, other, strict=True))
        for one, other in combinations(spans, 2)
    )
    if overlap or sum(math.prod(piece.stored.shape) for piece in pieces) != math.prod(shape):
        raise RefusedError(f"the shards don't cover {name} exactly once; a rank's file is missing or from another save")
    return StoredTensor(shape, partial(_assemble, shape, pieces))


def _assemble(shape: tuple[int, ...], pieces: list[_Piece]) -> torch.Tensor:
    parts = [piece.stored.read() for piece in pieces]
    whole = parts[0].new_empty(shape)
    for piece, part in zip(pieces, parts, strict=True):
        whole[tuple(slice(span.start, span.stop) for span in piece.spans)] = part
    return whole
