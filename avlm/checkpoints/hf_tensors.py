"""The tensors of safetensors files, by name."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from avlm.checkpoints.safetensors_header import read_header
from avlm.checkpoints.stored import Block, Piece, StoredTensor, dense_strides, from_shards
from avlm.errors import RefusedError

_DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "BOOL": torch.bool,
    "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip


def open_tensors(files: Iterable[Path], only: re.Pattern[str] | None = None) -> dict[str, StoredTensor]:
    """Whole tensors, also where NeMo AutoModel's ranks each saved a slice."""
    shards: dict[str, list[Piece]] = {}
    dtypes: dict[str, torch.dtype] = {}
    for path in files:
        for name, entry in read_header(path).items():
            if only and not only.search(name):
                continue
            if entry.dtype not in _DTYPES:
                raise RefusedError(f"{name} in {path} is {entry.dtype}; quantised weights can't be loaded")
            if name in shards and entry.offsets is None:
                raise RefusedError(f"{name} is stored twice, the second time in {path}")
            dtypes[name], corner = _DTYPES[entry.dtype], (0,) * len(entry.shape)
            block = partial(Block, path, entry.span.start, dtypes[name], dense_strides(entry.shape))
            shards.setdefault(name, []).append(Piece(entry.offsets or corner, entry.shape, block, corner))
    return {name: from_shards(name, _extent(pieces), dtypes[name], pieces) for name, pieces in shards.items()}


def _extent(pieces: list[Piece]) -> tuple[int, ...]:
    """The files don't record a whole tensor's shape. If its last shard is missing, the model's config shows that."""
    regions = [piece.region for piece in pieces if all(piece.shape)] or [pieces[0].region]
    return tuple(max(cut.stop for cut in axis) for axis in zip(*regions, strict=False))
