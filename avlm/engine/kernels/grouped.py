# mypy: allow-untyped-defs
"""The experts' matrix products, on rows that are sorted into tiles of one expert each."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from avlm.engine.kernels.arguments import FP8, Matrices, blocks_of, dot_block, multiprocessors, pipeline_stages
from avlm.engine.kernels.dense import as_fp8


class Tiling(NamedTuple):
    """The tile sizes and launch options of a product."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    extra: int = 0
    resident: int = 0
    tma: bool = False
    store: int = 0
    swap: bool = False


# By the mean number of rows an expert: few are bound by reading the weights, many by arithmetic.
_ANY = float("inf")
_HALF = {10: Tiling(16, 128, 128, 4, 3), 48: Tiling(64, 128, 64, 4, 4), _ANY: Tiling(128, 256, 64, 8, 4)}
TILINGS = {
    torch.bfloat16: _HALF,
    torch.float16: _HALF,
    torch.float32: {_ANY: Tiling(16, 64, 32, 4, 2)},
    FP8: {48: Tiling(64, 128, 128, 4, 4), _ANY: Tiling(128, 256, 128, 8, 4)},
    torch.uint8: {10: Tiling(16, 128, 64, 4, 3), _ANY: Tiling(128, 128, 64, 8, 3)},
}


def choose_tiling(dtype: torch.dtype, rows_an_expert: float) -> Tiling:
    return next(tiling for most, tiling in TILINGS[dtype].items() if rows_an_expert <= most)


@triton.jit
def _block(at, first, start, limit, K: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr):
    k = start + tl.arange(0, BLOCK_K)[None, :]
    at += tl.minimum(first + tl.arange(0, ROWS), limit - 1)[:, None] * K + k
    return tl.load(at) if K % BLOCK_K == 0 else tl.load(at, k < K, 0.0)


@triton.jit
def _unpacked(at, block_scales, first, start, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr):
    """An FP4 code's bits, moved into a float16, give its number times 2**-14."""
    n = tl.minimum(first + tl.arange(0, ROWS), N - 1)[:, None]
    pair, block = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :], start // 16 + tl.arange(0, BLOCK_K // 16)[None, :]
    packed = tl.load(at + n * (K // 2) + pair, pair < K // 2, 0).to(tl.uint16)
    codes = tl.interleave(packed, packed >> 4)
    numbers = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True) * 16384
    scales = tl.load(block_scales + n * (K // 16) + block, block < K // 16, 0.0).to(tl.float16)
    return (numbers.reshape(ROWS, BLOCK_K // 16, 16) * scales[:, :, None]).reshape(ROWS, BLOCK_K)


@triton.jit
def _finish(total, out, row, column, expert, scales, input_scales, output_scales,
    ACTIVATE: tl.constexpr, N: tl.constexpr, STORE: tl.constexpr):
    if scales is not None:
        total *= tl.load(scales + expert) * (1.0 if input_scales is None else tl.load(input_scales + expert))
    if ACTIVATE:
        total = tl.where(total < 0, 0.0, total * total)
    if output_scales is not None:
        total = as_fp8(total, tl.load(output_scales + expert))
    M: tl.constexpr = total.shape[0]
    W: tl.constexpr = total.shape[1]
    if STORE == 0:
        n = column + tl.arange(0, W)[None, :]
        tl.store(out + row.to(tl.int64) * N + tl.arange(0, M)[:, None] * N + n, total, n < N)
    elif out.block_shape[1] == W:
        out.store([row, column], total.to(out.dtype))
    else:
        left, right = total.to(out.dtype).reshape(M, 2, W // 2).permute(0, 2, 1).split()
        out.store([row, column], left)
        out.store([row, column + W // 2], right)


@triton.jit
def _tile(
    tile, x, weights, weights2, out, owners, scales, input_scales, block_scales, output_scales,
    ACTIVATE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    EXTRA: tl.constexpr, TMA: tl.constexpr, STORE: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (N + BLOCK_N + EXTRA - 1) // (BLOCK_N + EXTRA)
    row, column = tile // ACROSS * BLOCK_M, tile % ACROSS * (BLOCK_N + EXTRA)
    expert = tl.load(owners + tile // ACROSS)
    total = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    more = tl.zeros((BLOCK_M, EXTRA if EXTRA else 16), tl.float32)
    for start in range(0, K, BLOCK_K):
        if TMA:
            rows = x.load([row, start])
            columns = weights.load([expert, column, start]).reshape(BLOCK_N, BLOCK_K)
        else:
            rows = _block(x + row.to(tl.int64) * K, 0, start, BLOCK_M, K, BLOCK_M, BLOCK_K)
            size = expert.to(tl.int64) * (N * K)
            if block_scales is None:
                columns = _block(weights + size, column, start, N, K, BLOCK_N, BLOCK_K)
            else:
                columns = _unpacked(weights + size // 2, block_scales + size // 16, column, start, N, K, BLOCK_N, BLOCK_K).to(rows.dtype)
        if SWAP:
            total = tl.dot(columns, rows.T, total, input_precision="ieee")
        else:
            total = tl.dot(rows, columns.T, total, input_precision="ieee")
        if EXTRA:
            more = tl.dot(rows, weights2.load([expert, column + BLOCK_N, start]).reshape(EXTRA, BLOCK_K).T, more)
    _finish(total.T if SWAP else total, out, row, column, expert, scales, input_scales, output_scales, ACTIVATE, N, STORE)
    if EXTRA:
        _finish(more, out, row, column + BLOCK_N, expert, scales, input_scales, output_scales, ACTIVATE, N, STORE)


@triton.jit
def _product(
    x, weights, weights2, out, owners, tile_count, scales, input_scales, block_scales, output_scales,
    ACTIVATE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    EXTRA: tl.constexpr, TMA: tl.constexpr, STORE: tl.constexpr, SWAP: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    tiles = tl.load(tile_count) * ((N + BLOCK_N + EXTRA - 1) // (BLOCK_N + EXTRA))
    if PROGRAMS:
        for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
            _tile(tile, x, weights, weights2, out, owners, scales, input_scales, block_scales, output_scales, ACTIVATE, N, K, BLOCK_M, BLOCK_N, BLOCK_K, EXTRA, TMA, STORE, SWAP)
    elif tl.program_id(0) < tiles:
        _tile(tl.program_id(0), x, weights, weights2, out, owners, scales, input_scales, block_scales, output_scales, ACTIVATE, N, K, BLOCK_M, BLOCK_N, BLOCK_K, EXTRA, TMA, STORE, SWAP)


def multiply(
    x: Tensor, matrices: Matrices, out: Tensor, owners: Tensor, tile_count: Tensor, tiling: Tiling,
    feeds: Matrices | None = None,
) -> None:  # fmt: skip
    """out = x @ matrix.T for each tile's owner. If it `feeds` other matrices, it is activated, and rounded for them."""
    t, depth, width = tiling, x.shape[1], out.shape[1]
    block_n, block_k = dot_block(width, t.columns), dot_block(depth, t.depth)
    a, w, w2, o = x, matrices.values, None, out
    tma = t.tma and depth % 16 == 0 and width % 16 == 0
    extra, store = (t.extra, t.store) if tma else (0, 0)
    if tma:
        a, w = TensorDescriptor.from_tensor(x, [t.rows, block_k]), TensorDescriptor.from_tensor(w, [1, block_n, block_k])
        w2 = TensorDescriptor.from_tensor(matrices.values, [1, extra, block_k]) if extra else None
    if store:
        o = TensorDescriptor.from_tensor(out, [t.rows, block_n // store])
    programs = t.resident * multiprocessors(x.device)
    _product[(programs or len(owners) * blocks_of(width, block_n + extra),)](
        a, w, w2, o, owners, tile_count, matrices.scales, matrices.input_scales, matrices.block_scales,
        feeds.input_scales if feeds else None, feeds is not None, width, depth, t.rows, block_n, block_k,
        extra, tma, store, t.swap, programs, num_warps=t.warps,
        num_stages=pipeline_stages(t.stages, (t.rows + block_n + extra) * block_k * x.element_size(), x.device),
    )  # fmt: skip
