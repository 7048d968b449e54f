"""An iteration's tensors under Megatron's own keys."""

import io
import os
import struct
import zipfile
from functools import cache, partial
from typing import Any, NamedTuple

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
_ZIP_END_BYTES = 22
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields between it and the data


def open_chunks(iteration: Iteration) -> dict[str, StoredTensor]:
    tensors = {}
    # Thousands of chunks are wrapped alike, and comparing their bytes is much quicker than parsing them.
    parsed: dict[tuple[Shape, int], _Archive] = {}
    for key, entry in iteration.weights.items():
        if entry.dtype not in _DTYPES:
            raise RefusedError(f"{key} in {iteration.folder} is {entry.dtype}; quantised weights can't be loaded")
        pieces = (
            Piece(chunk.offsets, chunk.shape, cache(partial(_find_block, key, chunk, parsed)), (0,) * len(chunk.shape))
            for chunk in entry.chunks
        )
        tensors[key] = from_shards(key, entry.shape, _DTYPES[entry.dtype], pieces)
    return tensors


class _Archive(NamedTuple):
    """What `torch.save` put around a chunk's array."""

    head: bytes  # all that comes before the array
    tail: bytes
    skipped_bytes: int
    dtype: torch.dtype
    strides: Shape


def _find_block(key: str, chunk: Chunk, parsed: dict[tuple[Shape, int], _Archive]) -> Block:
    """The chunk's array. `torch.load` would read all of a chunk, which may hold many experts."""
    try:
        with chunk.path.open("rb", buffering=0) as file:
            window, kind = _Window(file.fileno(), chunk.span), (chunk.shape, len(chunk.span))
            archive = parsed.get(kind)
            if not archive or window.ends(len(archive.head)) != (archive.head, archive.tail):
                archive = parsed[kind] = _parse(window, chunk)
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        raise RefusedError(f"{chunk.path} is damaged where it holds {key}: {error!r}") from None
    start = chunk.span.start + len(archive.head) + archive.skipped_bytes
    return Block(chunk.path, start, archive.dtype, archive.strides)


def _parse(window: Any, chunk: Chunk) -> _Archive:
    archive = zipfile.ZipFile(window)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    tensor = inert_pickle.load(io.BytesIO(archive.read(members["data.pkl"])))
    if type(tensor).__name__ == "_rebuild_parameter":
        tensor = tensor.arguments[0]
    (_, storage_class, storage_name, *_), skipped, shape, strides, *_ = tensor.arguments
    dtype, data = _STORAGE_DTYPES[storage_class.__name__], members[f"data/{storage_name}"]
    window.seek(data.header_offset)
    lengths = _ZIP_ENTRY_HEADER.unpack(window.read(_ZIP_ENTRY_HEADER.size))
    start = window.tell() + sum(lengths)
    last = skipped + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    is_described_first = members["data.pkl"].header_offset < data.header_offset
    if data.compress_type != zipfile.ZIP_STORED or min((skipped, *strides)) < 0 or not is_described_first:
        raise ValueError("it is not a plain array")
    if (last + 1) * dtype.itemsize > min(data.file_size, len(chunk.span) - start):
        raise ValueError("it is shorter than its shape")
    head, tail = window.ends(start)
    return _Archive(head, tail, skipped * dtype.itemsize, dtype, _strides_for(chunk.shape, shape, strides))


def _strides_for(wanted: Shape, shape: Shape, strides: Shape) -> Shape:
    """A chunk of a stacked tensor is saved without its leading axis."""
    if shape == wanted:
        return strides
    if strides == dense_strides(shape) and torch.Size(shape).numel() == torch.Size(wanted).numel():
        return dense_strides(wanted)
    return torch.empty_strided(shape, strides, device="meta").view(wanted).stride()


class _Window:
    """A span of a file, with as much of a file's interface as `zipfile` uses."""

    def __init__(self, descriptor: int, span: range) -> None:
        self._descriptor, self._span, self._position = descriptor, span, 0

    def ends(self, head_size: int) -> tuple[bytes, bytes]:
        tail = os.pread(self._descriptor, _ZIP_END_BYTES, self._span.stop - _ZIP_END_BYTES)
        return os.pread(self._descriptor, head_size, self._span.start), tail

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
