"""An iteration's tensors under Megatron's own keys."""

import os
import struct
import zipfile
from functools import cache, partial
from typing import Any, BinaryIO

import torch

from avlm.checkpoints.megatron import inert_pickle
from avlm.checkpoints.megatron.index import Chunk, Iteration
from avlm.checkpoints.stored import Block, Piece, Shape, StoredTensor, dense_strides, from_shards
from avlm.errors import RefusedError

_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16, "HalfStorage": torch.float16, "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64, "LongStorage": torch.int64, "IntStorage": torch.int32,
    "ByteStorage": torch.uint8, "BoolStorage": torch.bool,
}  # fmt: skip
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in _STORAGE_DTYPES.values()}
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields between it and the data


def open_chunks(iteration: Iteration) -> dict[str, StoredTensor]:
    tensors = {}
    for key, entry in iteration.weights.items():
        if entry.dtype not in _DTYPES:
            raise RefusedError(f"{key} in {iteration.folder} is {entry.dtype}; quantised weights can't be loaded")
        pieces = (
            Piece(chunk.offsets, chunk.shape, cache(partial(_find_block, key, chunk)), (0,) * len(chunk.shape))
            for chunk in entry.chunks
        )
        tensors[key] = from_shards(key, entry.shape, _DTYPES[entry.dtype], pieces)
    return tensors


def _find_block(key: str, chunk: Chunk) -> Block:
    """`torch.load` would read all of a chunk, which may hold many experts. This only finds its array."""
    try:
        with chunk.path.open("rb", buffering=0) as file:
            window: Any = _Window(file, chunk.span)
            archive = zipfile.ZipFile(window)
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            tensor = inert_pickle.loads(archive.read(members["data.pkl"]))
            if type(tensor).__name__ == "_rebuild_parameter":
                tensor = tensor.arguments[0]
            (_, storage_class, storage_name, *_), skipped, shape, strides, *_ = tensor.arguments
            dtype, data = _STORAGE_DTYPES[storage_class.__name__], members[f"data/{storage_name}"]
            window.seek(data.header_offset)
            header_size = _ZIP_ENTRY_HEADER.size + sum(_ZIP_ENTRY_HEADER.unpack(window.read(_ZIP_ENTRY_HEADER.size)))
        last = skipped + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if data.compress_type != zipfile.ZIP_STORED or min((skipped, *strides)) < 0:
            raise ValueError("it is not a plain array")
        if (last + 1) * dtype.itemsize > min(data.file_size, len(chunk.span) - data.header_offset - header_size):
            raise ValueError("it is shorter than its shape")
        start = chunk.span.start + data.header_offset + header_size + skipped * dtype.itemsize
        return Block(chunk.path, start, dtype, _strides_for(chunk.shape, shape, strides))
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        raise RefusedError(f"{chunk.path} is damaged where it holds {key}: {error!r}") from None


def _strides_for(wanted: Shape, shape: Shape, strides: Shape) -> Shape:
    """A chunk of a stacked tensor is saved without its leading axis."""
    if shape == wanted:
        return strides
    if strides == dense_strides(shape) and torch.Size(shape).numel() == torch.Size(wanted).numel():
        return dense_strides(wanted)
    return torch.empty_strided(shape, strides, device="meta").view(wanted).stride()


class _Window:
    """A span of a file, with as much of a file's interface as `zipfile` uses."""

    def __init__(self, file: BinaryIO, span: range) -> None:
        self._descriptor, self._span, self._position = file.fileno(), span, 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, len(self._span))[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, len(self._span) - self._position)
        data = os.pread(self._descriptor, left if size < 0 else min(size, left), self._span.start + self._position)
        self._position += len(data)
        return data
