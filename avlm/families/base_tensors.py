"""The base's values of the tensors that adapters edit, kept at hand for the next change of adapter."""

import tempfile
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import IO

import torch

from avlm.checkpoints.edits import Values, as_tensor
from avlm.checkpoints.fill import READER_THREADS
from avlm.checkpoints.stored import Block, Piece, StoredTensor, dense_strides, from_shards
from avlm.engine.host_copy import HostCopy
from avlm.runs.files import writing_to

MAX_HOST_BYTES = 8 << 30  # a rank. The playbooks' adapters edit 3.2 GB of Nemotron Omni


class BaseTensors:
    """Tensors by name: in host memory while that has room, and beyond that on disk."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[str, HostCopy | StoredTensor] = {}
        self._room = MAX_HOST_BYTES

    def keep(self, tensors: Mapping[str, Values]) -> None:
        """A name keeps the first values that it was given."""
        fitting = {}
        for name in sorted(tensors.keys() - self._kept.keys()):
            values = tensors[name]
            if (size := prod(values.shape) * values.dtype.itemsize) <= self._room:
                self._room -= size
                fitting[name] = values
            else:
                self._kept[name] = values if isinstance(values, StoredTensor) else self._spilled(name, values)
        with ThreadPoolExecutor(READER_THREADS) as pool:
            self._kept.update(zip(fitting, pool.map(self._in_host_memory, fitting.values()), strict=True))

    def __getitem__(self, name: str) -> Values:
        kept = self._kept[name]
        return kept.to(self._device) if isinstance(kept, HostCopy) else kept

    def _in_host_memory(self, values: Values) -> HostCopy:
        return HostCopy(as_tensor(values), for_gpu=self._device.type == "cuda")

    @cached_property
    def _spill_file(self) -> IO[bytes]:
        """It has no name, so a kill leaves nothing behind."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _spilled(self, name: str, tensor: torch.Tensor) -> StoredTensor:
        with writing_to(Path(tempfile.gettempdir()), "TMPDIR"):
            file = self._spill_file
            start = file.tell()
            file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
        shape, corner = tuple(tensor.shape), (0,) * tensor.ndim
        block = partial(Block, Path(f"/dev/fd/{file.fileno()}"), start, tensor.dtype, dense_strides(shape))
        return from_shards(name, shape, tensor.dtype, [Piece(corner, shape, block, corner)])
