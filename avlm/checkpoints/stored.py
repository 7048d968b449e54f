"""A tensor on disk, as pieces of files. Cutting and joining read nothing, and a read touches only its region."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch

from avlm.errors import RefusedError

Shape = tuple[int, ...]
Region = tuple[slice, ...]  # without steps; the axes that it leaves out are whole
READ_BYTES = 16 << 20  # larger pieces are read in parts


class _Scratch(threading.local):
    """A buffer for each thread. Fresh memory for every read costs page faults, and the allocator hoards it."""

    buffer = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        if len(self.buffer) < size:
            self.buffer = torch.empty(max(size, READ_BYTES), dtype=torch.uint8)
        return self.buffer[:size]


_scratch = _Scratch()


class Reader(Protocol):
    """An array, of which any box can be read."""

    def read(self, origin: Shape, shape: Shape) -> torch.Tensor: ...


class Block(NamedTuple):
    """An array in a file."""

    path: Path
    start: int
    dtype: torch.dtype
    strides: Shape

    def read(self, origin: Shape, shape: Shape) -> torch.Tensor:
        """Valid until this thread's next read. It maps no file, as mapped pages count as the process's memory."""
        first = sum(index * stride for index, stride in zip(origin, self.strides, strict=True))
        strides = self.strides[len(self.strides) - len(shape) :]
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        data = _scratch.take(count * self.dtype.itemsize)
        position, unread = self.start + first * self.dtype.itemsize, data.numpy().data
        try:
            with self.path.open("rb", buffering=0) as file:
                while unread:
                    if not (size := os.preadv(file.fileno(), [unread], position)):
                        raise RefusedError(f"{self.path} is damaged or half written: it ends inside a tensor")
                    position, unread = position + size, unread[size:]
        except OSError as error:
            raise RefusedError(f"can't read {self.path}: {error.strerror}") from None
        return data.view(self.dtype).as_strided(shape, strides)


class _Held(NamedTuple):
    """An array in memory, which is read as a block is."""

    tensor: torch.Tensor

    def read(self, origin: Shape, shape: Shape) -> torch.Tensor:
        leading = len(origin) - len(shape)
        cuts = (slice(start, start + size) for start, size in zip(origin[leading:], shape, strict=True))
        return self.tensor[origin[:leading]][tuple(cuts)]


class Piece(NamedTuple):
    """A box of a tensor's values that lies in one array on disk."""

    offsets: Shape  # where it lies in its tensor
    shape: Shape
    block: Callable[[], Reader]  # finding it may take a read
    origin: Shape  # where it lies in its block, which may have more leading axes

    @property
    def region(self) -> Region:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.shape, strict=True))

    def crop(self, spans: Sequence[range]) -> "Piece | None":
        offsets, shape, origin = [], [], list(self.origin)
        for axis, span in enumerate(spans, -len(spans)):
            start, stop = max(span.start, self.offsets[axis]), min(span.stop, self.offsets[axis] + self.shape[axis])
            if start >= stop:
                return None
            offsets.append(start - span.start)
            shape.append(stop - start)
            origin[axis] += start - self.offsets[axis]
        return Piece(tuple(offsets), tuple(shape), self.block, tuple(origin))

    def slabs(self, elements: int) -> Iterator["Piece"]:
        """Runs of rows of about that size."""
        rows = max(1, elements // math.prod(self.shape[1:]))
        if not self.shape or self.shape[0] <= rows:
            yield self
            return
        for skipped in range(0, self.shape[0], rows):
            origin = list(self.origin)
            origin[-len(self.shape)] += skipped
            shape = (min(rows, self.shape[0] - skipped), *self.shape[1:])
            yield Piece((self.offsets[0] + skipped, *self.offsets[1:]), shape, self.block, tuple(origin))


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet."""

    name: str  # as the checkpoint has it, for messages
    shape: Shape
    dtype: torch.dtype
    pieces: tuple[Piece, ...]

    def __getitem__(self, region: Region | slice) -> "StoredTensor":
        region = region if isinstance(region, tuple) else (region,)
        if not region:
            return self
        cuts = (*region, *[slice(None)] * (len(self.shape) - len(region)))
        spans = [range(size)[cut] for size, cut in zip(self.shape, cuts, strict=True)]
        if any(span.step != 1 for span in spans):
            raise ValueError(f"a region has no steps, but {region} does")
        pieces = filter(None, (piece.crop(spans) for piece in self.pieces))
        return replace(self, shape=tuple(map(len, spans)), pieces=tuple(pieces))

    def unbind(self) -> list["StoredTensor"]:
        """One tensor for each index of the first axis."""
        parts: list[list[Piece]] = [[] for _ in range(self.shape[0])]
        for piece in self.pieces:
            for row in piece.slabs(1):
                parts[row.offsets[0]].append(row._replace(offsets=row.offsets[1:], shape=row.shape[1:]))
        return [replace(self, shape=self.shape[1:], pieces=tuple(pieces)) for pieces in parts]

    def read(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.copy_to(tensor)
        return tensor

    def copy_to(self, target: torch.Tensor) -> None:
        """Straight to the target's device and dtype, without ever holding the whole tensor."""
        if target.shape != self.shape:
            raise ValueError(f"{self.name} is {list(self.shape)}, but its target is {list(target.shape)}")
        for piece in self.pieces:
            for slab in piece.slabs(READ_BYTES // self.dtype.itemsize):
                target[slab.region].copy_(slab.block().read(slab.origin, slab.shape))


def in_memory(name: str, tensor: torch.Tensor) -> StoredTensor:
    shape, corner = tuple(tensor.shape), (0,) * tensor.ndim
    return from_shards(name, shape, tensor.dtype, [Piece(corner, shape, lambda: _Held(tensor), corner)])


def concatenate(parts: Sequence[StoredTensor]) -> StoredTensor:
    """Along the first axis."""
    pieces, rows = [], 0
    for part in parts:
        if not part.shape or (part.shape[1:], part.dtype) != (parts[0].shape[1:], parts[0].dtype):
            raise RefusedError(f"{part.name} and {parts[0].name} are parts of one tensor, but differ in width or dtype")
        pieces += [piece._replace(offsets=(rows + piece.offsets[0], *piece.offsets[1:])) for piece in part.pieces]
        rows += part.shape[0]
    return replace(parts[0], shape=(rows, *parts[0].shape[1:]), pieces=tuple(pieces))


def from_shards(name: str, shape: Shape, dtype: torch.dtype, shards: Iterable[Piece]) -> StoredTensor:
    """Refuses shards that leave a gap or overlap. Empty ones and replicas are dropped."""
    pieces = tuple({(shard.offsets, shard.shape): shard for shard in shards if all(shard.shape)}.values())
    if not _tile(shape, pieces):
        raise RefusedError(f"the shards don't cover {name} exactly once; a rank's file is missing or from another save")
    return StoredTensor(name, shape, dtype, pieces)


def _tile(shape: Shape, pieces: tuple[Piece, ...]) -> bool:
    if any(not len(piece.offsets) == len(piece.shape) == len(shape) for piece in pieces):
        return False
    if sum(math.prod(piece.shape) for piece in pieces) != math.prod(shape):
        return False
    if len(pieces) <= 1:
        return all(piece.shape == shape and not any(piece.offsets) for piece in pieces)
    starts = np.array([piece.offsets for piece in pieces])
    stops = starts + [piece.shape for piece in pieces]
    begins_before_end = (starts[:, None] < stops).all(axis=2)
    meetings = (begins_before_end & begins_before_end.T).sum()
    return bool(meetings == len(pieces) and (starts >= 0).all() and (stops <= shape).all())


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
