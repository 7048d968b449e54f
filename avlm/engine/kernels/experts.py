# mypy: allow-untyped-defs
"""The mixture of experts in four launches: route, up, down, combine.

Routing lists each expert's (token, choice) pairs, and the products gather their rows through those lists, so
activations are never sorted and the host never learns a count. The order within a list changes no result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from avlm.engine.kernels.arguments import ExpertWeights, blocks_of, dot_block, pipeline_stages, power_of_two


class ProductShape(NamedTuple):
    """The tile sizes and launch options of one of the experts' products."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# By the mean number of pairs an expert: few rows are bound by reading the weights, many by arithmetic.
PRODUCT_SHAPES = (
    (10, ProductShape(16, 128, 128, 4, 3)),
    (48, ProductShape(64, 128, 64, 4, 4)),
    (float("inf"), ProductShape(128, 256, 64, 8, 4)),
)
FLOAT32_SHAPE = ProductShape(16, 64, 32, 4, 2)


@triton.jit(do_not_specialize=["tokens", "first"])
def _route(
    logits, choice_bias, shares, lists, counts, tokens, scale, first, HELD: tl.constexpr,
    NORMALISE: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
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
    tl.store(shares + pair, tl.where(held, share * scale, 0.0), choice < TOP_K)
    place = tl.atomic_add(counts + chosen, 1, held, sem="relaxed")
    tl.store(lists + chosen * tokens + place, pair, held)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x, weights, out, lists, counts, tokens,
    PAIRS_A_ROW: tl.constexpr, ACTIVATE: tl.constexpr, EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """out[pair] = x[pair // PAIRS_A_ROW] @ weights[its expert].T. An expert's tiles are neighbours, to share L2."""
    experts = tl.arange(0, BLOCK_E)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(sizes, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0))
    size = tl.load(counts + expert)
    m = tile % tl.cdiv(size, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tile // tl.cdiv(size, BLOCK_M) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    # Places past the end repeat the last row or column, which spares the loop its masks.
    pair = tl.load(lists + expert * tokens + tl.minimum(m, size - 1)).to(tl.int64)
    x_at = x + (pair // PAIRS_A_ROW)[:, None] * K + k[None, :]
    weight_at = weights + expert.to(tl.int64) * N * K + tl.minimum(n, N - 1)[None, :] * K + k[:, None]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            rows, columns = tl.load(x_at), tl.load(weight_at)
        else:
            rows = tl.load(x_at, (start + k < K)[None, :], 0.0)
            columns = tl.load(weight_at, (start + k < K)[:, None], 0.0)
        total = tl.dot(rows, columns, total, input_precision="ieee")
        x_at += BLOCK_K
        weight_at += BLOCK_K
    if ACTIVATE:
        total = tl.where(total < 0, 0.0, total * total)
    tl.store(out + pair[:, None] * N + n[None, :], total, (m < size)[:, None] & (n < N)[None, :])


@triton.jit
def _combine(outputs, shares, mixed, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        pair = token * TOP_K + k
        share = tl.where(column < WIDTH, tl.load(shares + pair), 0.0)  # also zero for another rank's expert
        total += share * tl.load(outputs + pair * WIDTH + column, share != 0, 0.0).to(tl.float32)
    tl.store(mixed + token * WIDTH + column, total, column < WIDTH)


def mix_experts(x: torch.Tensor, router_logits: torch.Tensor, weights: ExpertWeights) -> torch.Tensor:
    tokens, hidden = x.shape
    experts, routes, top_k = len(weights.up), len(weights.choice_bias), weights.top_k
    pairs = tokens * top_k
    shares = torch.empty(pairs, dtype=torch.float32, device=x.device)
    lists = torch.empty(experts, tokens, dtype=torch.int32, device=x.device)
    counts = torch.zeros(experts, dtype=torch.int32, device=x.device)
    _route[(tokens,)](
        router_logits, weights.choice_bias, shares, lists, counts, tokens, weights.scale, weights.first, experts,
        weights.normalise, routes, top_k, power_of_two(routes), power_of_two(top_k), num_warps=1,
    )  # fmt: skip

    shape = (
        FLOAT32_SHAPE if x.dtype == torch.float32 else next(s for most, s in PRODUCT_SHAPES if pairs <= most * routes)
    )

    def multiply(rows: torch.Tensor, matrices: torch.Tensor, pairs_a_row: int, activate: bool) -> torch.Tensor:
        _, width, depth = matrices.shape
        block_n, block_k = dot_block(width, shape.columns), dot_block(depth, shape.depth)
        most_tiles = (pairs // shape.rows + min(experts, pairs)) * blocks_of(width, block_n)
        out = rows.new_empty(pairs, width)
        _product[(most_tiles,)](
            rows, matrices, out, lists, counts, tokens, pairs_a_row, activate, experts, width, depth,
            power_of_two(experts), shape.rows, block_n, block_k, num_warps=shape.warps,
            num_stages=pipeline_stages(shape.stages, (shape.rows + block_n) * block_k * x.element_size(), x.device),
        )  # fmt: skip
        return out

    outputs = multiply(multiply(x, weights.up, top_k, activate=True), weights.down, 1, activate=False)
    mixed = torch.empty_like(x)
    _combine[(tokens, blocks_of(hidden, 1024))](outputs, shares, mixed, top_k, hidden, 1024)
    return mixed
