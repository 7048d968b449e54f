# mypy: allow-untyped-defs
"""The mixture of experts in five launches: route, sort, up, down, combine.

Each of a token's choices gets a row in a matrix that is sorted by expert, where every expert begins a new tile. The
host never learns a count, and the order of an expert's rows changes no result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from avlm.engine.kernels.arguments import FP8, ExpertWeights, blocks_of, power_of_two
from avlm.engine.kernels.dense import as_fp8
from avlm.engine.kernels.grouped import choose_tiling, multiply


@triton.jit(do_not_specialize=["first"])
def _route(
    logits, choice_bias, shares, choices, rows, counts, scale, first, HELD: tl.constexpr,
    NORMALISE: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Gives each choice its expert, or -1 for another rank's, its share, and its row among that expert's."""
    token = tl.program_id(0)
    expert, choice = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    scores = tl.sigmoid(tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0))
    merit = scores + tl.load(choice_bias + expert, expert < EXPERTS, float("-inf"))
    # A NaN must still choose distinct, real experts; it reaches the output through their shares.
    merit = tl.where(expert < EXPERTS, tl.where(merit == merit, merit, 0.0), float("-inf"))
    chosen, share = tl.zeros((BLOCK_K,), tl.int32), tl.zeros((BLOCK_K,), tl.float32)
    for k in tl.static_range(TOP_K):
        best = tl.argmax(merit, 0)
        chosen = tl.where(choice == k, best, chosen)
        share = tl.where(choice == k, tl.sum(tl.where(expert == best, scores, 0.0)), share)
        merit = tl.where(expert == best, float("-inf"), merit)
    if NORMALISE:
        share /= tl.sum(share) + 1e-20
    pair = token * TOP_K + choice
    chosen -= first
    held = (choice < TOP_K) & (chosen >= 0) & (chosen < HELD)
    tl.store(choices + pair, tl.where(held, chosen, -1), choice < TOP_K)
    tl.store(shares + pair, tl.where(held, share * scale, 0.0), choice < TOP_K)
    tl.store(rows + pair, tl.atomic_add(counts + chosen, 1, held, sem="relaxed"), held)


@triton.jit
def _sort(
    x, input_scales, choices, ranks, counts, out, rows, owners, tile_count, TILE: tl.constexpr,
    HELD: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copies a token to the row of each of its choices, and notes which expert owns each tile."""
    token = tl.program_id(0).to(tl.int64)
    experts, column = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK)
    tiles = tl.cdiv(tl.load(counts + experts, experts < HELD, 0), TILE)
    if token == 0:
        tl.store(tile_count, tl.sum(tiles))
    values = tl.load(x + token * WIDTH + column, column < WIDTH)
    for k in tl.static_range(TOP_K):
        expert = tl.load(choices + token * TOP_K + k)
        if expert >= 0:
            row = tl.sum(tl.where(experts < expert, tiles, 0)) * TILE + tl.load(ranks + token * TOP_K + k)
            tl.store(rows + token * TOP_K + k, row)
            tl.store(owners + row // TILE, expert, row % TILE == 0)
            copy = values if input_scales is None else as_fp8(values, tl.load(input_scales + expert))
            tl.store(out + row.to(tl.int64) * WIDTH + column, copy, column < WIDTH)


@triton.jit
def _combine(outputs, rows, shares, onto, mixed, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + k).to(tl.int64)
        share = tl.where(column < WIDTH, tl.load(shares + token * TOP_K + k), 0.0)  # zero for another rank's expert
        total += share * tl.load(outputs + row * WIDTH + column, share != 0, 0.0).to(tl.float32)
    if onto is not None:
        total += tl.load(onto + token * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(mixed + token * WIDTH + column, total, column < WIDTH)


def mix_experts(x: Tensor, router_logits: Tensor, weights: ExpertWeights, onto: Tensor | None = None) -> Tensor:
    (tokens, hidden), up, down = x.shape, weights.up, weights.down
    held, routes, top_k = len(up.values), len(weights.choice_bias), weights.top_k
    pairs = tokens * top_k
    shares = x.new_empty(pairs, dtype=torch.float32)
    choices, ranks, rows = (x.new_empty(pairs, dtype=torch.int32) for _ in range(3))
    counts = x.new_zeros(held, dtype=torch.int32)
    _route[(tokens,)](
        router_logits, weights.choice_bias, shares, choices, ranks, counts, weights.scale, weights.first, held,
        weights.normalise, routes, top_k, power_of_two(routes), power_of_two(top_k), num_warps=1,
    )  # fmt: skip

    tiling = choose_tiling(up.values.dtype, pairs / routes)
    most_tiles = pairs // tiling.rows + min(held, pairs)
    owners, tile_count = counts.new_empty(most_tiles), counts.new_empty(1)
    operand = x.dtype if up.input_scales is None else FP8
    inputs = x.new_empty(most_tiles * tiling.rows, hidden, dtype=operand)
    _sort[(tokens,)](
        x, up.input_scales, choices, ranks, counts, inputs, rows, owners, tile_count, tiling.rows,
        held, top_k, hidden, power_of_two(held), power_of_two(hidden),
    )  # fmt: skip

    inner = inputs.new_empty(len(inputs), up.values.shape[1])
    multiply(inputs, up, inner, owners, tile_count, tiling, feeds=down)
    outputs = inputs if operand == x.dtype else torch.empty_like(inputs, dtype=x.dtype)
    multiply(inner, down, outputs, owners, tile_count, tiling)
    mixed = torch.empty_like(x)
    _combine[(tokens, blocks_of(hidden, 1024))](outputs, rows, shares, onto, mixed, top_k, hidden, 1024)
    return mixed
