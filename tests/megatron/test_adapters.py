"""Adapters that the fast engine can't stand for, against Bridge's own uncached pass from before it saved them."""

from functools import partial

import pytest
import torch

from avlm.config.parallelism import WHOLE, Split
from avlm.errors import RefusedError
from tests.checkpoints.helpers import run_loader
from tests.megatron.conftest import BASE, ITERATION
from tests.megatron.runs import EP, ETP, TP, on_ranks
from tests.support.inputs import question_row, write_rows

QUESTION, STEPS = "What is a let?", 4
DORA = "dora", ["linear_qkv", "out_proj"]  # Bridge can't train it on output_layer
DORA_ON_MAMBA = "dora", ["linear_qkv", "in_proj", "out_proj"]  # Bridge can't save this as torch_dist
CANONICAL = "canonical_lora", ["linear_q", "linear_v", "in_proj", "out_proj", "output_layer"]
IN_HALVES = "canonical_lora", ["linear_q", "linear_k", "linear_v", "linear_fc1_up", "linear_fc1_gate", "linear_fc2"]
ON_EXPERTS = "lora", ["linear_fc1", "linear_fc2"]
BESIDE_EXPERTS = "lora", ["linear_qkv", "linear_proj", "in_proj", "out_proj", "output_layer"]


@pytest.fixture
def train(new_run, tiny, tmp_path):
    """Saves an adapter. Returns a way to make runs of it on QUESTION, and the logits that training gave."""
    prompter = run_loader(tiny / "published").prompter
    prompt = prompter.for_clips().prompt(question_row(0, QUESTION, has_clip=False)).request.tokens.tolist()
    data = write_rows(tmp_path / "rows.jsonl", [{"conversation": [{"role": "user", "content": QUESTION}]}])

    def train(file_format, kind, targets, split):
        options = {"type": kind, "target_modules": [f"language_model*.{target}" for target in targets]}
        base, adapter = tiny / "megatron" / BASE / ITERATION, tmp_path / "adapter"
        logits = on_ranks(
            split.size, "writing.write_adapter", base, adapter, file_format, options, split, prompt, STEPS
        )
        return partial(new_run, adapter=adapter, data_path=data, text_only=True), torch.from_numpy(logits)

    return train


def assert_as_trained(run, expected):
    logits = run.logits(run.records[0])
    print(f"largest gap between logits: {(logits - expected).abs().max():.1e}")
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("file_format", "kind", "targets", "trained", "split"),
    [
        ("torch_dist", *DORA, WHOLE, {}),
        ("torch_dist", *DORA, Split(tp=4), {TP: 4, EP: 2}),
        ("fsdp_dtensor", *DORA_ON_MAMBA, WHOLE, {}),
        ("torch_dist", *CANONICAL, WHOLE, {TP: 2}),
        ("torch_dist", *CANONICAL, Split(tp=2), {}),
        ("fsdp_dtensor", *CANONICAL, WHOLE, {TP: 2}),
        ("fsdp_dtensor", *CANONICAL, Split(tp=2), {}),
        ("torch_dist", *IN_HALVES, Split(tp=2), {TP: 2}),
        ("fsdp_dtensor", *IN_HALVES, Split(tp=2), {TP: 2}),
        ("torch_dist", *ON_EXPERTS, Split(tp=2, etp=2), {TP: 2, ETP: 2}),
        ("fsdp_dtensor", *ON_EXPERTS, Split(tp=2, etp=2), {TP: 2, ETP: 2}),
    ],
)
def test_an_adapter_answers_as_it_did_in_training(train, file_format, kind, targets, trained, split):
    new_run, expected = train(file_format, kind, targets, trained)
    run = new_run("adapted").on_megatron(max(split.values(), default=1), **split)
    assert_as_trained(run, expected)

    bare = new_run("bare", adapter=None).on_the_fast_engine()
    assert (expected[0] - bare.logits(bare.records[0])[0]).abs().max() > 0.1
    if kind != "lora":
        with pytest.raises(RefusedError, match="merged"):
            run.on_the_fast_engine()


@pytest.mark.parametrize(
    ("file_format", "kind", "targets", "trained", "ranks", "message"),
    [
        ("fsdp_dtensor", *DORA_ON_MAMBA, 2, 2, "keeps only one rank's DoRA magnitudes"),
        ("torch_dist", *IN_HALVES, 2, 1, "adapts linear_fc1 in two halves"),
        ("torch_dist", *CANONICAL, 1, 4, "more ranks than the model's 2 KV heads"),
    ],
)
def test_an_adapter_that_would_answer_otherwise_is_refused(train, file_format, kind, targets, trained, ranks, message):
    new_run, _ = train(file_format, kind, targets, Split(tp=trained))
    assert message in new_run("adapted").refusal(ranks, **{TP: ranks})


@pytest.mark.parametrize("file_format", ["torch_dist", "fsdp_dtensor"])
def test_lora_from_more_ranks_than_kv_heads(train, file_format):
    new_run, expected = train(file_format, *BESIDE_EXPERTS, Split(tp=4))
    assert_as_trained(new_run("megatron").on_megatron(4, **{TP: 4, EP: 2}), expected)
    assert_as_trained(new_run("fast").on_the_fast_engine(), expected)
