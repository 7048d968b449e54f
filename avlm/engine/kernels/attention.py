# mypy: allow-untyped-defs
"""Flash attention over a shared prefix and each sequence's own keys.

A tile's rows are all the query heads of one KV head for a few tokens, so that even single decoding steps fill the
tensor cores and the rows of a clip read its prefix together.
"""

import math

import torch
import triton
import triton.language as tl

from avlm.engine.kernels.arguments import PROMPT_TILE, STEP_TILE, Tiles, dot_block, pipeline_stages, power_of_two


@triton.jit
def _absorb(
    query, total, top, mass, keys, start, stop, row_stop, scale,
    MASKED: tl.constexpr, KV_WIDTH: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Adds keys start..stop to an online softmax. If MASKED, each row sees only those before its `row_stop`."""
    d = tl.arange(0, BLOCK_D)
    for block in range(start, stop, BLOCK_K):
        k = block + tl.arange(0, BLOCK_K)
        at = keys + k[:, None].to(tl.int64) * 2 * KV_WIDTH + d[None, :]
        inside = (d < D)[None, :]
        if MASKED:
            inside = inside & (k < stop)[:, None]
        scores = tl.dot(query, tl.trans(tl.load(at, inside, 0.0)), input_precision="ieee") * scale
        if MASKED:
            scores = tl.where(k[None, :] < row_stop[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares = tl.exp2(scores - new_top[:, None])
        rescale = tl.exp2(top - new_top)
        values = tl.load(at + KV_WIDTH, inside, 0.0)
        total = tl.dot(shares.to(values.dtype), values, total * rescale[:, None], input_precision="ieee")
        mass = mass * rescale + tl.sum(shares, 1)
        top = new_top
    return total, top, mass


@triton.jit
def _attend(
    queries, out, cache, tiles, own_start, position, query_stride, scale,
    STEPS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile = tiles + (tl.num_programs(0) - 1 - tl.program_id(0)) * 4  # later tokens see more keys, so they start first
    first, count = tl.load(tile), tl.load(tile + 1)
    if count == 0:
        return
    token = tl.arange(0, TOKENS * BLOCK_G) // BLOCK_G
    head = tl.arange(0, TOKENS * BLOCK_G) % BLOCK_G
    d = tl.arange(0, BLOCK_D)
    real = ((token < count) & (head < GROUP))[:, None] & (d < D)[None, :]
    row = (first + token).to(tl.int64)[:, None]
    column = (tl.program_id(1) * GROUP + head)[:, None] * D + d[None, :]
    query = tl.load(queries + row * query_stride + column, real, 0.0)
    keys = cache + tl.program_id(1) * D
    W: tl.constexpr = KV_HEADS * D

    total = tl.zeros((TOKENS * BLOCK_G, BLOCK_D), tl.float32)
    top = tl.full((TOKENS * BLOCK_G,), -1e30, tl.float32)
    mass = tl.zeros((TOKENS * BLOCK_G,), tl.float32)

    start, shared = tl.load(tile + 2), tl.load(tile + 3)
    edge = start + shared // BLOCK_K * BLOCK_K
    stops = start + shared + tl.zeros_like(token)
    total, top, mass = _absorb(query, total, top, mass, keys, start, edge, stops, scale, False, W, D, BLOCK_D, BLOCK_K)
    total, top, mass = _absorb(
        query, total, top, mass, keys, edge, start + shared, stops, scale, True, W, D, BLOCK_D, BLOCK_K
    )

    if STEPS:
        for i in range(count):
            start, stop = tl.load(own_start + first + i), tl.load(position + first + i) + 1
            stops = stop + tl.zeros_like(token)
            own = _absorb(query, total, top, mass, keys, start, stop, stops, scale, True, W, D, BLOCK_D, BLOCK_K)
            # Chosen afterwards and not masked, since one row's NaN would survive a product with zero.
            total = tl.where((token == i)[:, None], own[0], total)
            top, mass = tl.where(token == i, own[1], top), tl.where(token == i, own[2], mass)
    else:
        start, here = tl.load(own_start + first), tl.load(position + first)
        edge = start + (here - start) // BLOCK_K * BLOCK_K
        stops = here + token + 1
        total, top, mass = _absorb(
            query, total, top, mass, keys, start, edge, stops, scale, False, W, D, BLOCK_D, BLOCK_K
        )
        total, top, mass = _absorb(
            query, total, top, mass, keys, edge, here + count, stops, scale, True, W, D, BLOCK_D, BLOCK_K
        )
    tl.store(out + row * W * GROUP + column, total / tl.maximum(mass, 1e-30)[:, None], real)


def attend(queries: torch.Tensor, out: torch.Tensor, cache: torch.Tensor, tiles: Tiles) -> None:
    _, _, kv_heads, head_size = cache.shape
    group = queries.shape[1] // (kv_heads * head_size)
    tokens = STEP_TILE if tiles.are_steps else PROMPT_TILE
    block_g, block_d = max(power_of_two(group), 16 // tokens), dot_block(head_size)
    block_k = 16 if cache.dtype == torch.float32 else 64
    row_bytes = block_d * cache.element_size()
    _attend[(len(tiles.table), kv_heads)](
        queries, out, cache, tiles.table, tiles.own_start, tiles.position, queries.stride(0),
        math.log2(math.e) / math.sqrt(head_size), tiles.are_steps, kv_heads, group, head_size,
        tokens, block_g, block_d, block_k,
        num_warps=8 if tokens * block_g >= 128 else 4,
        num_stages=pipeline_stages(3, 2 * block_k * row_bytes, cache.device, tokens * block_g * row_bytes),
    )  # fmt: skip
