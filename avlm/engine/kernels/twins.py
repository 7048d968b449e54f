"""Plain torch versions of the kernels, for CPUs and as the reference in tests."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avlm.engine.kernels.arguments import (
    FP8,
    FP8_MAX,
    SPLIT_MIX,
    ExpertWeights,
    Lottery,
    Matrices,
    ScanStates,
    ScanWeights,
    Segments,
    Tiles,
    signed,
)

SCAN_CHUNK = 64
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def add_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds `update` to `residual` in place, and returns the sum's RMS norm."""
    residual += update
    return F.rms_norm(residual.float(), weight.shape, weight.float(), eps).to(residual.dtype)


def add_layer_norm(update: Tensor, scale: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Adds `update` times `scale` to `residual` in place, and returns the sum's layer norm."""
    residual.addcmul_(update, scale)
    return F.layer_norm(residual, weight.shape, weight, bias, eps)


def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def fp8_linear(x: Tensor, weight: Tensor, weight_scale: Tensor, input_scale: Tensor) -> Tensor:
    return F.linear(_rounded_to_fp8(x, input_scale), weight.float() * weight_scale).to(x.dtype)


def _rounded_to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * scale


def resize(frames: Tensor, height: int, width: int) -> Tensor:
    """From bytes with the channels last to float32 with the channels first, as the video processor does it."""
    pixels = frames.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    if pixels.shape[2:] == (height, width):
        return pixels
    return F.interpolate(pixels, (height, width), mode="bicubic", align_corners=False, antialias=True)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    """The RMS norm of x * silu(gate), in groups of channels."""
    gated = (x.float() * F.silu(gate.float())).unflatten(1, (groups, -1))
    return (F.rms_norm(gated, gated.shape[-1:], eps=eps).flatten(1) * weight).to(x.dtype)


def squared_relu(x: Tensor) -> Tensor:
    """In place."""
    return x.relu_().square_()


def convolve(x: Tensor, out: Tensor, weight: Tensor, bias: Tensor, states: Tensor, segments: Segments) -> None:
    """A causal depthwise convolution, then SiLU. `weight` is (taps, channels); a state is the last taps - 1 inputs."""
    taps = len(weight)
    for first, length, source, slot, _ in segments.table.tolist():
        history = states[source] if source >= 0 else torch.zeros_like(states[slot])
        inputs = torch.cat([history, x[first : first + length]])
        out[first : first + length] = F.silu((inputs.float().unfold(0, taps, 1) * weight.T).sum(dim=-1) + bias)
        states[slot] = inputs[length:]


def scan(xbc: Tensor, step: Tensor, out: Tensor, weights: ScanWeights, slots: ScanStates, segments: Segments) -> None:
    """Mamba-2's recurrence, state = exp(A dt) state + dt B x and y = C state + D x, a chunk of tokens at a time."""
    states, backlogs = slots
    c_width = weights.groups * states.shape[2]
    inputs, c = torch.cat([xbc[:, :-c_width], step], dim=1), xbc[:, -c_width:]
    for first, length, source, slot, backlog in segments.table.tolist():
        state = states[source] if source >= 0 else torch.zeros_like(states[slot])
        for start in range(first, first + length, SCAN_CHUNK):
            tokens = slice(start, min(start + SCAN_CHUNK, first + length))
            with_backlog = torch.cat([backlogs[source, :backlog], inputs[tokens]])
            y, state = _scan_chunk(with_backlog, F.pad(c[tokens], (0, 0, backlog, 0)), state, weights)
            out[tokens] = y[backlog:]
        if segments.are_steps and backlog < backlogs.shape[1]:
            backlogs[slot, backlog] = inputs[first]
        else:
            states[slot] = state


def _scan_chunk(inputs: Tensor, c: Tensor, state: Tensor, weights: ScanWeights) -> tuple[Tensor, Tensor]:
    """The tokens' outputs, and the state after them."""
    heads, state_size, head_size = state.shape
    x, b, step = inputs.float().split([heads * head_size, weights.groups * state_size, heads], dim=1)
    x = x.unflatten(1, (heads, head_size)).transpose(0, 1)
    b, c = (_by_head(part, weights.groups, heads) for part in (b, c.float()))
    dt = F.softplus(step + weights.step_bias).clamp(*weights.step_limits).T
    # Differences of this running sum lose too many digits in float32.
    log_decay = (dt * weights.decay_rate[:, None]).double().cumsum(dim=1)
    decay = (log_decay[:, :, None] - log_decay[:, None, :]).clamp(max=0).exp().tril().float()
    written = x * dt[..., None]
    y = (c @ b.mT * decay) @ written + log_decay.exp().float()[..., None] * (c @ state)
    state = state * log_decay[:, -1, None, None].exp().float() + b.mT @ (written * decay[:, -1, :, None])
    return (y + weights.skip[:, None, None] * x).transpose(0, 1).flatten(1), state


def _by_head(grouped: Tensor, groups: int, heads: int) -> Tensor:
    return grouped.unflatten(1, (groups, -1)).repeat_interleave(heads // groups, dim=1).transpose(0, 1)


def attend(queries: Tensor, out: Tensor, cache: Tensor, tiles: Tiles) -> None:
    """Grouped-query attention over `cache`, which is (positions, keys or values, KV heads, head size)."""
    own_start, position = tiles.own_start.tolist(), tiles.position.tolist()
    for first, count, shared_start, shared_length in tiles.table.tolist():
        runs = (
            [(token, token + 1) for token in range(first, first + count)]
            if tiles.are_steps
            else [(first, first + count)]
        )
        for start, stop in runs:
            seen = torch.cat(
                [cache[shared_start : shared_start + shared_length], cache[own_start[start] : position[stop - 1] + 1]]
            )
            keys, values = seen.float().permute(1, 2, 0, 3)
            query = queries[start:stop].float().unflatten(1, (-1, cache.shape[-1])).transpose(0, 1)
            causal = torch.ones(stop - start, len(seen), dtype=torch.bool, device=out.device).tril(
                len(seen) - stop + start
            )
            mixed = F.scaled_dot_product_attention(query[None], keys[None], values[None], causal, enable_gqa=True)
            out[start:stop] = mixed[0].transpose(0, 1).flatten(1)


def mix_experts(x: Tensor, router_logits: Tensor, weights: ExpertWeights, onto: Tensor | None = None) -> Tensor:
    """The weighted sum of each token's chosen experts, plus `onto`."""
    scores = router_logits.sigmoid()
    chosen = (scores + weights.choice_bias).topk(weights.top_k, dim=1).indices
    shares = scores.gather(1, chosen)
    if weights.normalise:
        shares /= shares.sum(dim=1, keepdim=True) + 1e-20
    mixed = torch.zeros_like(x, dtype=torch.float32)
    chosen -= weights.first
    for expert in chosen[(chosen >= 0) & (chosen < len(weights.up.values))].unique().tolist():
        tokens, choice = torch.where(chosen == expert)
        output = _product(squared_relu(_product(x[tokens], weights.up, expert)), weights.down, expert).to(x.dtype)
        mixed.index_add_(0, tokens, output * shares[tokens, choice, None])
    return (mixed * weights.scale + (0 if onto is None else onto)).to(x.dtype)


def _product(x: Tensor, matrices: Matrices, expert: int) -> Tensor:
    values = matrices.values[expert]
    if matrices.scales is None:
        return F.linear(x, values)
    if matrices.block_scales is not None:
        codes = torch.stack([values & 15, values >> 4], dim=-1).flatten(1).long()
        numbers = torch.tensor(FP4_MAGNITUDES, device=x.device)[codes & 7] * torch.where(codes < 8, 1, -1)
        values = numbers * matrices.block_scales[expert].float().repeat_interleave(16, dim=1)
    if matrices.input_scales is not None:
        x = _rounded_to_fp8(x, matrices.input_scales[expert])
    return F.linear(x.float(), values.float()) * matrices.scales[expert]


def gumbel_noise(states: Tensor, vocabulary: int) -> Tensor:
    """Added to logits, it makes each token the highest with its softmax's probability."""
    step, *factors = map(signed, SPLIT_MIX)
    bits = states[:, None] + torch.arange(vocabulary, device=states.device) * step
    for shift, factor in zip((30, 27), factors, strict=True):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor  # torch shifts the sign in
    # Small numbers win, since floats are finest there.
    uniform = ((((bits >> 32) & (2**32 - 1)).float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -(-torch.log1p(-uniform)).log()


def draw(logits: Tensor, lottery: Lottery) -> Tensor:
    """Each row's token. Of equal logits at the edge of `top_p`, the later tokens stay, as in transformers."""
    scores = (logits.float() - lottery.peaks[:, None]) / lottery.temperatures[:, None]
    scores.masked_fill_(logits < lottery.floors[:, None], -torch.inf)
    if (lottery.top_p < 1).any():
        ascending, order = scores.sort(stable=True)
        is_tail = ascending.softmax(dim=1).cumsum(dim=1) <= 1 - lottery.top_p[:, None]
        is_tail[:, -1] = False
        scores.masked_fill_(is_tail.scatter(1, order, is_tail), -torch.inf)
    return (scores + gumbel_noise(lottery.states, logits.shape[1])).argmax(dim=1)
