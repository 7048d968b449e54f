"""Sampled tokens against the distribution that transformers' filters leave."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from avlm.engine.jobs import NO_TOKEN, Request, Sampling, Thought
from avlm.engine.kernels import kernels_for
from avlm.engine.sampler import Sampler

DRAWS = 6000
LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0))
LEVEL = 1e-3  # a right sampler fails one such test in a thousand, whatever the seed


def request(sampling, row=0, sample=0):
    return Request(None, np.ones(1, dtype=np.int64), 0, sampling, bool, row=row, sample=sample)


def draw(requests, device, steps=1, logits=LOGITS, slots=None):
    """A row of tokens for each step."""
    slots = slots or range(len(requests))
    sampler = Sampler(max(slots) + 1, device, kernels_for(device))
    for slot, own in zip(slots, requests, strict=True):
        sampler.begin(slot, own)
    return torch.stack([sampler.pick(logits.repeat(len(slots), 1).to(device), slots) for _ in range(steps)]).cpu()


def filtered(sampling):
    scores = TemperatureLogitsWarper(sampling.temperature)(None, LOGITS[None])
    scores = TopKLogitsWarper(sampling.top_k or len(LOGITS))(None, scores)
    return TopPLogitsWarper(sampling.top_p)(None, scores)[0].softmax(dim=0).double()


def p_value(tokens, probabilities):
    """Pearson's test."""
    counts, is_possible = tokens.flatten().bincount(minlength=len(probabilities)), probabilities > 0
    if counts[~is_possible].any():
        return 0
    expected = probabilities[is_possible] * tokens.numel()
    statistic = ((counts[is_possible] - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2))


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.6, "top_p": 0.95}, {"top_k": 7}, {"temperature": 2.0, "top_k": 12, "top_p": 0.7}],
    ids=str,
)
def test_frequencies_fit_transformers_filtered_distribution_and_no_other(device, options):
    sampling = Sampling(1, **{"temperature": 1.0} | options)
    tokens = draw([request(sampling, row) for row in range(DRAWS)], device)

    assert p_value(tokens, filtered(sampling)) > LEVEL
    wrong = [{"top_p": sampling.top_p * 0.9}, {"temperature": sampling.temperature * 1.5}]
    wrong += [{"top_p": sampling.top_p + 0.04}] if sampling.top_p < 1 else []
    wrong += [{"top_k": sampling.top_k + 1}] if options == {"top_k": 7} else []
    assert all(p_value(tokens, filtered(replace(sampling, **change))) < LEVEL for change in wrong)


@pytest.mark.parametrize("varied", ["seed", "row", "sample", "step"])
def test_neighbouring_seeds_rows_samples_and_steps_are_independent(device, varied):
    sampling, numbers = Sampling(9, temperature=1.0, top_k=4), range(DRAWS)
    if varied == "step":
        first, second = draw([request(sampling, row) for row in numbers], device, steps=2)
    else:
        seeded = [request(replace(sampling, seed=number)) for number in numbers]
        requests = seeded if varied == "seed" else [request(sampling, **{varied: number}) for number in numbers]
        first, second = draw(requests, device).view(-1, 2).T
    assert p_value(first * len(LOGITS) + second, filtered(sampling).outer(filtered(sampling)).flatten()) > LEVEL


def test_a_row_draws_the_same_in_any_slot_and_company(device):
    own = request(Sampling(9, temperature=1.5, top_p=0.9, seed=3), row=5)
    others = [request(Sampling(9)), request(Sampling(9, temperature=0.5, top_k=1)), request(Sampling(9, 1.3))]
    together = draw([*others, own], device, steps=9, slots=[4, 0, 2, 7])

    assert together[:, 3].equal(draw([own], device, steps=9)[:, 0]) and len(together[:, 3].unique()) > 3
    assert (together[:, :2] == LOGITS.argmax()).all()


@pytest.mark.parametrize(("generated", "is_shut"), [([5, 5, 5], True), ([5, 1, 5], False), ([5, 5, 5, 1], True)])
def test_a_row_that_is_computed_again_knows_whether_its_thought_ended(device, generated, is_shut):
    sampler, thought = Sampler(1, device), Thought(0, 1, is_open=True, limit=3, closing=[1, 2])
    sampler.begin(0, replace(request(Sampling(9)), thought=thought), generated)
    expected = thought.closing[len(generated) - 3] if is_shut else LOGITS.argmax()
    assert sampler.pick(LOGITS[None].to(device), [0]).item() == expected


def test_extreme_filters_leave_the_likeliest_token_or_all(device):
    tiny = [Sampling(1, temperature=1e-5), Sampling(1, temperature=100, top_p=1e-60)]
    assert (draw([request(own, row) for own in tiny for row in range(50)], device) == LOGITS.argmax()).all()
    wide = [Sampling(1, temperature=1.0, top_k=top_k) for top_k in (0, 10**9)]
    assert draw([request(own, row) for own in wide for row in range(50)], device).view(2, -1).diff(dim=0).eq(0).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(device, value):
    spoilt = LOGITS.clone().index_fill(0, torch.tensor(3), value)
    assert draw([request(Sampling(1, temperature=1.0, top_k=5, top_p=0.5))], device, logits=spoilt).item() == NO_TOKEN
