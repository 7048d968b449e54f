"""The tensors of safetensors files, or of a file of `torch.save`, by name."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from avlm.checkpoints.quantisation_config import OTHER_METHOD
from avlm.checkpoints.safetensors_header import read_header
from avlm.checkpoints.stored import Block, Piece, StoredTensor, dense_strides, from_shards, in_memory
from avlm.errors import RefusedError

_DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "BOOL": torch.bool,
    "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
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
                raise RefusedError(f"{name} in {path} is {entry.dtype}, {OTHER_METHOD}")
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


def open_pickled_tensors(path: Path) -> dict[str, StoredTensor]:
    """Reads the whole file, so it is for adapters. `weights_only` builds nothing but tensors and plain data."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise RefusedError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}); save its tensors as safetensors"
        ) from None
    if not isinstance(content, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in content.values()):
        raise RefusedError(f"{path} should hold tensors by name, as a state dict does")
    return {str(name): in_memory(str(name), tensor.detach()) for name, tensor in content.items()}
