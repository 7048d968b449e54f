"""ModelOpt's FP8 and NVFP4 matrices among a checkpoint's tensors. A weight's dtype decides its format."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from avlm.checkpoints.edits import Values
from avlm.checkpoints.quantisation_config import OTHER_METHOD
from avlm.checkpoints.stored import Piece, Reader, Shape, StoredTensor
from avlm.errors import RefusedError

Format = Literal["fp8", "nvfp4"]
BLOCK = 16  # the inputs that share a scale in NVFP4

_FORMATS: dict[torch.dtype, Format] = {torch.float8_e4m3fn: "fp8", torch.uint8: "nvfp4"}
_KV_SCALE = re.compile(r"\.(k_proj\.k|v_proj\.v)_scale$")
_OF_OTHER_METHODS = re.compile(r"\.(pre_quant_scale|weight_scale_inv|weight_packed|qweight|SCB|weight\.absmax)$")
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_CODES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = torch.cartesian_prod(_CODES, _CODES).flip(1)  # by byte, whose low four bits are the first of two inputs
_E4M3_NAN = 0x7F  # the bytes above it are negative


@dataclass(frozen=True)
class Quantised:
    """A linear layer's matrix as it is stored."""

    codes: StoredTensor
    scale: float  # of the whole matrix
    block_scales: StoredTensor | None = None  # NVFP4's
    input_scale: float | None = None  # FP8's, unless only the weights were quantised

    @property
    def format(self) -> Format:
        return _FORMATS[self.codes.dtype]

    @property
    def shape(self) -> Shape:
        outputs, stored_inputs = self.codes.shape
        return outputs, stored_inputs * (2 if self.block_scales else 1)

    def parts(self) -> dict[str, Values]:
        """By ModelOpt's names."""
        scale = torch.tensor(self.scale)
        if self.block_scales:
            return {"weight": self.codes, "weight_scale": self.block_scales, "weight_scale_2": scale}
        return {"weight": self.codes, "weight_scale": scale, "input_scale": torch.tensor(self.input_scale)}

    def dequantised(self) -> StoredTensor:
        return _read_through(self, replace(self.codes, shape=self.shape, dtype=torch.float32))

    def read(self, origin: Shape, shape: Shape) -> torch.Tensor:
        """That box of the values, in float32."""
        rows, (_, first), (_, width) = slice(origin[0], origin[0] + shape[0]), origin, shape
        if not self.block_scales:
            return self.codes[rows, first : first + width].read().float().mul_(self.scale)
        blocks = _PAIRS.index_select(0, self.codes[rows].read().flatten().int()).view(shape[0], -1, BLOCK)
        blocks *= self.block_scales[rows].read().float().mul_(self.scale).unsqueeze(2)
        return blocks.flatten(1)[:, first : first + width]


class Unpacked(NamedTuple):
    """A checkpoint's tensors, with each quantised matrix and its scales as one."""

    tensors: dict[str, StoredTensor]  # the quantised ones give their values when read
    quantised: dict[str, Quantised]
    kv_scales: int  # how many were left out


def unpack(stored: Mapping[str, StoredTensor]) -> Unpacked:
    """Reads only the scalars. A scale that belongs to no quantised matrix stays among the tensors, as a stray."""
    if foreign := next(filter(_OF_OTHER_METHODS.search, stored), None):
        raise RefusedError(f"the checkpoint holds {foreign}, {OTHER_METHOD}")
    tensors = {name: tensor for name, tensor in stored.items() if not _KV_SCALE.search(name)}
    kv_scales = len(stored) - len(tensors)
    weights = [name for name, tensor in tensors.items() if name.endswith(".weight") and tensor.dtype in _FORMATS]
    quantised = {name: _take_matrix(name.removesuffix(".weight"), tensors) for name in weights}
    return Unpacked(tensors | {name: matrix.dequantised() for name, matrix in quantised.items()}, quantised, kv_scales)


def _take_matrix(module: str, tensors: dict[str, StoredTensor]) -> Quantised:
    codes = tensors[f"{module}.weight"]
    if len(codes.shape) != 2:
        raise RefusedError(f"{codes.name} is quantised but no matrix, {OTHER_METHOD}")

    def take(leaf: str) -> StoredTensor:
        if (scale := tensors.pop(f"{module}.{leaf}", None)) is None:
            raise RefusedError(f"{codes.name} is quantised ({codes.dtype}), but the checkpoint lacks its {leaf}")
        return scale

    input_scale = tensors.pop(f"{module}.input_scale", None)
    if _FORMATS[codes.dtype] == "fp8":
        return Quantised(codes, _scalar(take("weight_scale")), None, _scalar(input_scale) if input_scale else None)
    blocks, needed = take("weight_scale"), (codes.shape[0], 2 * codes.shape[1] / BLOCK)
    if (blocks.dtype, blocks.shape) != (torch.float8_e4m3fn, needed):
        found = f"{blocks.name} is {blocks.dtype} {list(blocks.shape)}"
        raise RefusedError(f"{found} and not one FP8 number for every {BLOCK} inputs, {OTHER_METHOD}")
    return Quantised(codes, _scalar(take("weight_scale_2")), _read_through(_BlockScales(blocks), blocks))


def _scalar(scale: StoredTensor) -> float:
    if scale.shape not in ((), (1,)) or not scale.dtype.is_floating_point:
        raise RefusedError(f"{scale.name} is {scale.dtype} {list(scale.shape)} and not one number, {OTHER_METHOD}")
    if not 0 < (value := scale.read().item()) < math.inf:
        raise RefusedError(f"{scale.name} is {value}, but a scale is positive and finite; quantise the model again")
    return value


class _BlockScales(NamedTuple):
    """Checks them as they are read, since they are a ninth of the weights. Zero is the scale of a block of zeros."""

    stored: StoredTensor

    def read(self, origin: Shape, shape: Shape) -> torch.Tensor:
        scales = self.stored[tuple(slice(at, at + size) for at, size in zip(origin, shape, strict=True))].read()
        if scales.view(torch.uint8).max() >= _E4M3_NAN:
            raise RefusedError(f"{self.stored.name} holds scales that are negative or NaN; quantise the model again")
        return scales


def _read_through(reader: Reader, outline: StoredTensor) -> StoredTensor:
    return replace(outline, pieces=(Piece((0, 0), outline.shape, lambda: reader, (0, 0)),))
