"""Each Triton kernel against its torch twin, at the real model's widths and at awkward ones."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from packaging.version import Version

from avlm.engine.kernels import twins
from avlm.engine.kernels.arguments import ExpertWeights, ScanWeights
from avlm.engine.packed.batch import Layout
from avlm.engine.packed.planner import EMPTY_STATE, Segment

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 8e-3}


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
def kernels(random):
    from avlm.engine.kernels import gpu

    return gpu


@pytest.fixture
def batch(random, is_real):
    """Steps with and without a prefix, a prefix that goes on and one that starts, and forks of both."""
    long = 700 if is_real else 70
    first, second = range(3, 3 + 20 + long), range(800, 800 + 19)
    steps = [Segment(1, slot, slot, range(900, 1033), 1100 + 80 * slot, 1 + 15 * slot) for slot in range(5)]
    steps.append(Segment(1, EMPTY_STATE, 5, range(0), 1600, 0))
    prefixes = [Segment(long, 6, 6, range(0), first.start, 20), Segment(19, EMPTY_STATE, 7, range(0), second.start, 0)]
    suffixes = [Segment(1, 6, 8, first, 1610, 0), Segment(2, 7, 9, second, 1620, 0), Segment(67, 6, 10, first, 1630, 0)]
    layout = Layout(steps, prefixes, suffixes)
    return layout.view(layout.packed().to(random(1).device))


def assert_near(actual, expected, dtype=None):
    """Row by row, so that one wrong token can't hide among hundreds of right ones."""
    tolerance = TOLERANCE[dtype or actual.dtype]
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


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


def test_scan(kernels, random, batch, is_real):
    heads, groups, state_size, head_size = (64, 8, 128, 64) if is_real else (4, 2, 5, 6)
    tokens = len(batch.position)
    xbc, step = random(tokens, heads * head_size + 2 * groups * state_size), random(tokens, heads + 16)[:, 16:]
    decay, skip, bias = random(3, heads, dtype=torch.float32).clone().unbind()
    weights = ScanWeights(-decay.exp(), skip.clone(), 2 * bias - 3, (0.001, 2.0), groups)
    before = random(12, heads, state_size, head_size, dtype=torch.float32)
    results = []
    for module in (kernels, twins):
        out, states = xbc.new_full((tokens, heads * head_size), torch.nan), before.clone()
        for group in batch.groups:
            module.scan(xbc, step, out, weights, states, group)
        results.append((out, states))

    assert_near(results[0][0], results[1][0])
    assert_near(results[0][1], results[1][1], xbc.dtype)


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


@pytest.mark.parametrize("pairs_an_expert", [0.1, 5, 30, 150])
def test_experts(kernels, random, is_real, pairs_an_expert):
    experts, top_k, hidden, width = (128, 6, 2688, 1856) if is_real else (5, 3, 40, 70)
    tokens = max(1, int(min(pairs_an_expert, 150 if is_real else 20) * experts / top_k))
    up, down = random(experts, width, hidden) * hidden**-0.5, random(experts, hidden, width) * width**-0.5
    weights = ExpertWeights(up, down, 0.1 * random(experts, dtype=torch.float32), top_k, normalise=True, scale=2.5)
    x, logits = random(tokens, hidden), random(tokens, experts, dtype=torch.float32)

    assert_near(kernels.mix_experts(x, logits, weights), twins.mix_experts(x, logits, weights))
    halves = [
        replace(weights, up=up[part], down=down[part], first=part.start) for part in (slice(0, 2), slice(2, None))
    ]
    assert_near(sum(kernels.mix_experts(x, logits, half) for half in halves), twins.mix_experts(x, logits, weights))
    logits[0] = torch.nan
    assert kernels.mix_experts(x, logits, weights).isnan().any(dim=1).tolist() == [True] + [False] * (tokens - 1)


@pytest.mark.skipif(INTERPRETED or not find_spec("triton"), reason="needs Triton, and must not start itself")
def test_kernels_in_tritons_interpreter():
    """The tests above without a GPU. Triton reads the switch when it is imported, so this takes another process."""
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("Triton 3.6's interpreter can't run a loop with numpy 2.4 or later")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "8 passed" in result.stdout
