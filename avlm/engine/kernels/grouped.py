# mypy: allow-untyped-defs
"""The experts' matrix products, on rows that are sorted into tiles of one expert each."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from avlm.engine.kernels.arguments import FP8, Matrices, blocks_of, dot_block, has_bulk_copies, pipeline_stages
from avlm.engine.kernels.dense import as_fp8


class Tiling(NamedTuple):
    """The tile sizes and launch options of a product."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# By the mean number of rows an expert: few are bound by reading the weights, many by arithmetic.
_ANY = float("inf")
_16_BITS = {12: Tiling(16, 128, 128, 4, 3), 52: Tiling(64, 128, 64, 4, 4), _ANY: Tiling(128, 256, 64, 8, 4)}
TILINGS = {
    torch.bfloat16: _16_BITS,
    torch.float16: _16_BITS,
    torch.float32: {_ANY: Tiling(16, 64, 32, 4, 2)},
    FP8: {64: Tiling(64, 128, 128, 4, 4), _ANY: Tiling(128, 256, 128, 8, 4)},
    torch.uint8: {12: Tiling(16, 128, 64, 4, 3), 80: Tiling(64, 128, 64, 4, 3), _ANY: Tiling(128, 128, 64, 8, 3)},
}


def choose_tiling(dtype: torch.dtype, rows_an_expert: float) -> Tiling:
    return next(tiling for most, tiling in TILINGS[dtype].items() if rows_an_expert <= most)


@triton.jit
def _block(matrix, first, start, height, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Rows past the end repeat the last, which spares most loads their masks."""
    column = start + tl.arange(0, COLUMNS)[None, :]
    at = matrix + tl.minimum(first + tl.arange(0, ROWS), height - 1)[:, None] * WIDTH + column
    return tl.load(at) if WIDTH % COLUMNS == 0 else tl.load(at, column < WIDTH, 0.0)


@triton.jit
def _unpacked(packed, block_scales):
    """An FP4 code's bits, moved into a float16, give its number over 2**14. Times its scale, it is exact in bf16."""
    codes = tl.interleave(packed, packed >> 4).to(tl.uint16)
    numbers = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True) * 16384
    blocks = numbers.reshape(block_scales.shape[0], block_scales.shape[1], 16)
    return (blocks * block_scales.to(tl.float16)[:, :, None]).reshape(numbers.shape)


@triton.jit
def _tile(
    x, weights, out, block_scales, scales, input_scales, output_scales, expert, row, column,
    ACTIVATE: tl.constexpr, BULK: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    before = expert.to(tl.int64) * (N * K)
    total = tl.zeros((BLOCK_M, BLOCK_N) if block_scales is None else (BLOCK_N, BLOCK_M), tl.float32)
    for k in range(0, K, BLOCK_K):
        if BULK:
            total = tl.dot(x.load([row, k]), weights.load([expert, column, k]).reshape(BLOCK_N, BLOCK_K).T, total)
        else:
            rows = _block(x + row.to(tl.int64) * K, 0, k, BLOCK_M, K, BLOCK_M, BLOCK_K)
            if block_scales is None:
                columns = _block(weights + before, column, k, N, K, BLOCK_N, BLOCK_K)
                total = tl.dot(rows, columns.T, total, input_precision="ieee")
            else:  # only the left operand can stay in registers
                packed = _block(weights + before // 2, column, k // 2, N, K // 2, BLOCK_N, BLOCK_K // 2)
                factors = _block(block_scales + before // 16, column, k // 16, N, K // 16, BLOCK_N, BLOCK_K // 16)
                total = tl.dot(_unpacked(packed, factors).to(rows.dtype), rows.T, total, input_precision="ieee")
    if block_scales is not None:
        total = total.T
    if scales is not None:
        total *= tl.load(scales + expert) * (1.0 if input_scales is None else tl.load(input_scales + expert))
    if ACTIVATE:
        total = tl.where(total < 0, 0.0, total * total)
    if output_scales is not None:
        total = as_fp8(total, tl.load(output_scales + expert))
    if BULK:
        out.store([row, column], total.to(out.dtype))
    else:
        n = column + tl.arange(0, BLOCK_N)[None, :]
        tl.store(out + row.to(tl.int64) * N + tl.arange(0, BLOCK_M)[:, None] * N + n, total, n < N)


@triton.jit
def _product(
    x, weights, out, last_weights, last_out, block_scales, scales, input_scales, output_scales, owners, tile_count,
    ACTIVATE: tl.constexpr, BULK: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LAST_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """An expert's tiles are neighbours, so that they share its weights in L2. The last across may be narrower."""
    tile, column = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N
    if tile >= tl.load(tile_count):
        return
    expert, row = tl.load(owners + tile), tile * BLOCK_M
    if LAST_N == BLOCK_N or column + BLOCK_N < N:
        _tile(
            x, weights, out, block_scales, scales, input_scales, output_scales, expert, row, column,
            ACTIVATE, BULK, N, K, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    else:
        _tile(
            x, last_weights, last_out, block_scales, scales, input_scales, output_scales, expert, row, column,
            ACTIVATE, BULK, N, K, BLOCK_M, LAST_N, BLOCK_K,
        )  # fmt: skip


def multiply(
    x: Tensor, matrices: Matrices, out: Tensor, owners: Tensor, tile_count: Tensor, tiling: Tiling,
    feeds: Matrices | None = None,
) -> None:  # fmt: skip
    """out = x @ matrix.T for each tile's owner. If it `feeds` other matrices, it is activated, and rounded for them."""
    depth, width, weights = x.shape[1], out.shape[1], matrices.values
    block_n, block_k = dot_block(width, tiling.columns), dot_block(depth, tiling.depth)
    is_bulk = has_bulk_copies(x.device) and x.dtype == weights.dtype != torch.float32 and depth % 16 == width % 16 == 0
    last_n = dot_block(width % block_n or block_n) if is_bulk else block_n

    def in_blocks(tensor: Tensor, *block: int) -> Any:
        return TensorDescriptor.from_tensor(tensor, list(block)) if is_bulk else tensor

    _product[(len(owners) * blocks_of(width, block_n),)](
        in_blocks(x, tiling.rows, block_k),
        in_blocks(weights, 1, block_n, block_k), in_blocks(out, tiling.rows, block_n),
        in_blocks(weights, 1, last_n, block_k), in_blocks(out, tiling.rows, last_n),
        matrices.block_scales, matrices.scales, matrices.input_scales, feeds.input_scales if feeds else None,
        owners, tile_count, feeds is not None, is_bulk, width, depth, tiling.rows, block_n, last_n, block_k,
        num_warps=tiling.warps,
        num_stages=pipeline_stages(tiling.stages, (tiling.rows + block_n) * block_k * x.element_size(), x.device),
    )  # fmt: skip
