"""Each Triton kernel against its torch twin, at the real model's widths and at awkward ones."""

import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from packaging.version import Version

from avlm.engine.kernels import twins
from avlm.engine.kernels.arguments import (
    FP8,
    MOST_BACKLOG,
    ExpertWeights,
    Lottery,
    Matrices,
    ScanStates,
    ScanWeights,
    Segments,
)
from avlm.engine.packed.batch import Layout
from avlm.engine.packed.passes import EMPTY_STATE, Segment

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 8e-3, torch.float16: 2e-3}


@pytest.fixture(params=["awkward"] if INTERPRETED else ["awkward", "real"])
def is_real(request):
    return request.param == "real"


@pytest.fixture
def random(request, is_real):
    device = "cpu" if INTERPRETED else request.getfixturevalue("gpu")
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape, dtype=torch.bfloat16 if is_real else torch.float32):
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    return draw


@pytest.fixture
def kernels(random, monkeypatch):
    from triton.runtime import interpreter

    from avlm.engine.kernels import gpu

    def convert(bits, source, target, rounding, convert=interpreter._convert_float):
        """The interpreter's own drops the carry when it rounds to FP8."""
        if target.primitive_bitwidth > 8:
            return convert(bits, source, target, rounding)
        return torch.tensor(bits).to(FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    return gpu


@pytest.fixture
def batch(random, is_real):
    """Steps with and without a prefix, a prefix that goes on and one that starts, and forks of both."""
    long = 700 if is_real else 70
    first, second = range(3, 3 + 20 + long), range(800, 800 + 19)
    steps = [Segment(1, slot, slot, range(900, 1033), 1100 + 80 * slot, 1 + 15 * slot) for slot in range(5)]
    steps = [replace(step, backlog=step.slot % (MOST_BACKLOG + 1)) for step in steps]
    steps.append(Segment(1, EMPTY_STATE, 5, range(0), 1600, 0))
    prefixes = [Segment(long, 6, 6, range(0), first.start, 20), Segment(19, EMPTY_STATE, 7, range(0), second.start, 0)]
    suffixes = [Segment(1, 6, 8, first, 1610, 0), Segment(2, 7, 9, second, 1620, 0), Segment(67, 6, 10, first, 1630, 0)]
    layout = Layout(steps, prefixes, suffixes)
    return layout.view(layout.packed().to(random(1).device))


def distances(actual, expected):
    """Row by row, so that one wrong token can't hide among hundreds of right ones."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


def assert_near(actual, expected, dtype=None):
    assert distances(actual, expected).max() < TOLERANCE[dtype or actual.dtype]


def test_norms_and_activation(kernels, random, is_real):
    width, groups = (2688, 8) if is_real else (42, 3)
    update, residual, weight, gate = random(9, width), random(9, width), random(width), random(9, 2 * width)[:, :width]
    twin_residual = residual.clone()

    assert_near(kernels.add_norm(update, residual, weight, 0.1), twins.add_norm(update, twin_residual, weight, 0.1))
    assert torch.equal(residual, twin_residual)
    assert_near(
        kernels.gated_norm(update, gate, weight, groups, 0.1), twins.gated_norm(update, gate, weight, groups, 0.1)
    )
    assert_near(kernels.squared_relu(update.clone()), twins.squared_relu(update.clone()))
    scale, bias = random(width), random(width)
    assert_near(
        kernels.add_layer_norm(update + 3, scale, residual, weight, bias, 0.1),
        twins.add_layer_norm(update + 3, scale, twin_residual, weight, bias, 0.1),
    )
    assert_near(residual, twin_residual)


def test_fused_gelu_is_nearer_to_float32_than_the_unfused(gpu):
    from avlm.engine.kernels.gpu import gelu_linear

    torch.manual_seed(0)
    for spread in (0.3, 1, 3):
        inputs = [torch.randn(shape, device=gpu) for shape in ((1018, 1280), (5120, 1280), 5120)]
        x, weight, bias = (part.bfloat16() for part in (inputs[0], inputs[1] * spread / 36, inputs[2] - 1))
        exact = twins.gelu_linear(x.float(), weight.float(), bias.float())
        assert (gelu_linear(x, weight, bias) - exact).norm() < (twins.gelu_linear(x, weight, bias) - exact).norm()


def test_fp8_linear(gpu):
    from avlm.engine.kernels.gpu import fp8_linear

    torch.manual_seed(0)
    x, weight = (
        torch.randn(77, 2688, device=gpu).bfloat16(),
        (90 * torch.randn(10304, 2688, device=gpu)).clamp(-448, 448),
    )
    # The inputs' scale is too small for a few of them, which must saturate.
    operands = weight.to(FP8), torch.tensor(0.003, device=gpu), torch.tensor(2.3 / 448, device=gpu)
    assert_near(fp8_linear(x, *operands), twins.fp8_linear(x, *operands))
    x[5, 9] = torch.nan
    assert fp8_linear(x, *operands).isnan().any(dim=1).nonzero().flatten().tolist() == [5]


def test_resizing(kernels, random, is_real):
    real = [((720, 1280), (384, 672)), ((1080, 1920), (384, 672)), ((240, 427), (384, 672)), ((512, 512), (512, 512))]
    for size, new_size in real if is_real else [((23, 37), (8, 12)), ((5, 9), (12, 9)), ((1, 30), (4, 2))]:
        frames = (128 + 60 * random(2, *size, 3, dtype=torch.float32)).clamp(0, 255).to(torch.uint8)
        # Either finds a position to about 1e-7 of the frame's width, and neighbours may differ by 255.
        slack = 255 * max(*size, 100) * 2e-7
        torch.testing.assert_close(
            kernels.resize(frames, *new_size), twins.resize(frames, *new_size), rtol=0, atol=slack
        )


def test_convolution(kernels, random, batch, is_real):
    channels = 6144 if is_real else 50
    x = random(len(batch.position), channels + 16)[:, 16:]
    weight, bias = random(4, channels, dtype=torch.float32), random(channels, dtype=torch.float32)
    before = random(12, 3, channels)
    results = []
    for module in (kernels, twins):
        out, states = x.new_full(x.shape, torch.nan), before.clone()
        for group in batch.groups:
            module.convolve(x, out, weight, bias, states, group)
        results.append((out, states))

    assert_near(results[0][0], results[1][0])
    assert torch.equal(results[0][1], results[1][1])


def scan_arguments(random, is_real, tokens):
    """Backlogs are NaN, so that a read of what no step wrote shows."""
    heads, groups, state_size, head_size = (64, 8, 128, 64) if is_real else (4, 2, 11, 6)
    xbc, step = random(tokens, heads * head_size + 2 * groups * state_size), random(tokens, heads + 16)[:, 16:]
    decay, skip, bias = random(3, heads, dtype=torch.float32).clone().unbind()
    weights = ScanWeights(-decay.exp(), skip.clone(), 2 * bias - 3, (0.001, 2.0), groups)
    backlogs = xbc.new_full((12, MOST_BACKLOG, heads * head_size + groups * state_size + heads), torch.nan)
    slots = ScanStates(random(12, heads, state_size, head_size, dtype=torch.float32), backlogs)
    return xbc, step, xbc.new_full((tokens, heads * head_size), torch.nan), weights, slots


def test_scan(kernels, random, batch, is_real):
    xbc, step, out, weights, slots = scan_arguments(random, is_real, len(batch.position))
    slots.backlogs.copy_(random(*slots.backlogs.shape))
    twin_out, twin_slots = out.clone(), deepcopy(slots)
    for group in batch.groups:
        kernels.scan(xbc, step, out, weights, slots, group)
        twins.scan(xbc, step, twin_out, weights, twin_slots, group)

    assert_near(out, twin_out)
    assert_near(slots.states, twin_slots.states, xbc.dtype)
    assert torch.equal(slots.backlogs, twin_slots.backlogs)


def test_steps_with_probes_between_give_the_scan_of_their_sequence(kernels, random, is_real):
    length = 2 * (MOST_BACKLOG + 1)
    xbc, step, out, weights, slots = scan_arguments(random, is_real, length + 1)
    expected = out.clone()

    def one(*row, are_steps=True):
        return Segments(torch.tensor([row], dtype=torch.int32, device=out.device), row[1], row[1], are_steps)

    twins.scan(xbc, step, expected, weights, slots, one(0, length, 1, 2, 0, are_steps=False))
    for token in range(length):
        backlog = token % (MOST_BACKLOG + 1)
        kernels.scan(xbc, step, out, weights, slots, one(length, 1, 1, 0, backlog))
        kernels.scan(xbc, step, out, weights, slots, one(token, 1, 1, 1, backlog))

    assert_near(out[:length], expected[:length])
    assert_near(slots.states[1], slots.states[2])


def test_attention(kernels, random, batch, is_real):
    heads, kv_heads, head_size = (32, 2, 128) if is_real else (6, 2, 10)
    queries = 2 * random(len(batch.position), heads * head_size + 16)[:, 16:]
    cache = random(1800, 2, kv_heads, head_size)
    cache[1033:1100] = cache[1697:] = torch.nan  # just past the ends of a prefix and of a suffix
    results = [queries.new_full(queries.shape, torch.nan) for _ in range(2)]
    for module, out in zip((kernels, twins), results, strict=True):
        for tiles in batch.tile_sets:
            module.attend(queries, out, cache, tiles)

    assert_near(*results)
    cache[batch.position[1]] = torch.nan  # one step's own key; it shares a tile with others
    kernels.attend(queries, results[0], cache, batch.tile_sets[0])
    assert results[0].isnan().any(dim=1).nonzero().flatten().tolist() == [1]


def random_matrices(random, kind, experts, outputs, inputs, largest_input):
    if kind == "plain":
        return Matrices(random(experts, outputs, inputs) * inputs**-0.5)
    scales, input_scales = (0.2 * random(experts, dtype=torch.float32)).exp(), (0.2 * random(experts).float()).exp()
    if kind == "fp8":
        values = (64 * random(experts, outputs, inputs)).clamp(-448, 448).to(FP8)
        return Matrices(values, scales * inputs**-0.5 / 64, input_scales * largest_input / 448)
    codes = random(experts, outputs, inputs // 2, dtype=torch.float32).view(torch.int32).to(torch.uint8)
    block_scales = (100 * random(experts, outputs, inputs // 16).abs()).clamp(max=448).to(FP8)
    return Matrices(codes, scales * inputs**-0.5 / 300, block_scales=block_scales)


def test_experts_in_blocks_with_a_narrower_last_one(kernels, random):
    """In float16, the only 16-bit type that the interpreter has."""
    up, down = (random(3, *shape, dtype=torch.float16) / 13 for shape in ((144, 160), (160, 144)))
    weights = ExpertWeights(Matrices(up), Matrices(down), random(3, dtype=torch.float32), 2, True, 1.0)
    x, logits = random(9, 160, dtype=torch.float16), random(9, 3, dtype=torch.float32)
    assert_near(kernels.mix_experts(x, logits, weights), twins.mix_experts(x, logits, weights))


def only(weights, experts):
    up, down = (
        Matrices(*(None if part is None else part[experts].clone() for part in vars(matrices).values()))
        for matrices in (weights.up, weights.down)
    )
    return replace(weights, up=up, down=down, first=experts.start)


@pytest.mark.parametrize("pairs_an_expert", [0.1, 5, 30, 150, 600])
@pytest.mark.parametrize("kind", ["plain", "fp8", "nvfp4"])
def test_experts(kernels, random, is_real, kind, pairs_an_expert):
    experts, top_k, hidden, width = (128, 6, 2688, 1856) if is_real else (5, 3, 40, 72)
    if not is_real and pairs_an_expert > 30:
        pytest.skip("only the real widths have tiles for so many")
    if kind != "plain" and not is_real:
        hidden, width = 48, 80
    tokens = max(1, int(pairs_an_expert * experts / top_k))
    up = random_matrices(random, kind, experts, width, hidden, largest_input=4)
    down = random_matrices(random, kind, experts, hidden, width, largest_input=20)
    weights = ExpertWeights(up, down, 0.1 * random(experts, dtype=torch.float32), top_k, normalise=True, scale=2.5)
    x, logits, onto = random(tokens, hidden), random(tokens, experts, dtype=torch.float32), random(tokens, hidden)
    expected = twins.mix_experts(x, logits, weights, onto)

    limits = dict.fromkeys((torch.median, torch.max), TOLERANCE[x.dtype])
    if kind == "fp8" and not INTERPRETED:
        # Tensor cores sum FP8 with fewer bits, which tips a few of the next roundings. Other scales would tip them all.
        unrounded = replace(weights, up=replace(up, input_scales=None), down=replace(down, input_scales=None))
        noise = distances(twins.mix_experts(x, logits, unrounded, onto), expected)
        limits = {measure: measure(noise) / 2 for measure in limits}

    halves = [kernels.mix_experts(x, logits, only(weights, part)) for part in (slice(0, 2), slice(2, None))]
    for mixed in (kernels.mix_experts(x, logits, weights, onto), sum(halves) + onto):
        for measure, limit in limits.items():
            assert measure(distances(mixed, expected)) < limit
    logits[0] = torch.nan
    assert kernels.mix_experts(x, logits, weights).isnan().any(dim=1).tolist() == [True] + [False] * (tokens - 1)


def test_draw(kernels, random, is_real):
    """bf16 has many equal logits, also at the edges of the filters."""
    rows, vocabulary = (600, 131072) if is_real else (24, 4500)
    logits = (3 * random(rows, vocabulary + 5)).bfloat16()[:, :vocabulary]
    logits[:, ::7] = -torch.inf
    row = torch.arange(rows, device=logits.device)
    lottery = Lottery(
        states=(random(rows, dtype=torch.float64) * 2**61).long(),
        temperatures=0.5 + (row % 5) / 2,
        top_p=torch.tensor([1, 0.95, 0.3, 0.01], device=row.device)[row % 4],
        floors=logits.float().topk(50).values[:, -1].masked_fill(row % 3 > 0, -torch.inf),
        peaks=logits.float().amax(dim=1),
    )
    tokens = kernels.draw(logits, lottery)
    assert tokens.equal(twins.draw(logits, lottery)) and (tokens != logits.argmax(dim=1)).sum() > rows / 2


@pytest.mark.skipif(INTERPRETED or not find_spec("triton"), reason="needs Triton, and must not start itself")
def test_kernels_in_tritons_interpreter():
    """The tests above without a GPU. Triton reads the switch when it is imported, so this takes another process."""
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("Triton 3.6's interpreter can't run a loop with numpy 2.4 or later")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "17 passed" in result.stdout
