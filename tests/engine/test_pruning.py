"""`video_pruning_rate` against transformers, which chooses the tokens in its own way."""

import shutil
from dataclasses import replace

import pytest
import torch
from transformers.models.nemotron_h_omni.modeling_nemotron_h_omni import compute_retention_mask

import avlm
from avlm.engine.jobs import Features, Sampling
from avlm.engine.packed.planner import Capacity
from avlm.engine.plain import PlainEngine
from avlm.errors import RefusedError, RowError
from avlm.families.omni.pruning import pruned_span
from avlm.families.omni.towers import OmniEncoder
from tests.checkpoints import helpers
from tests.engine.running import Running, assert_each_is_a_load_of_its_own
from tests.engine.test_variants import save_adapter
from tests.support.engines import LogitsLog, answer_all, hybrid_engine, make_job, omni_prompter
from tests.support.inputs import hf_row, make_spec, noise_clip, question_row, read_rows, write_clip, write_rows
from tests.support.tiny_omni import make_model, stock_inputs, stock_logits

QUESTIONS = ["Who served?", "Who won?"]
ROWS = [question_row(*row) for row in enumerate(QUESTIONS)]
LONG = noise_clip(1, frames=20, size=(64, 64), seconds_of_sound=0)
CASES = {
    "odd frames and sound": (noise_clip(2, frames=7), 0.3),
    "a count just under a whole number": (LONG, 0.8),
    "only the first tubelet stays": (noise_clip(3, frames=6), 0.95),
    "a still": (noise_clip(4, frames=1), 0.5),
}


def on_engine(name, model, processor, clip, rate, sampling):
    prompter, log = omni_prompter(model, processor, name == "fast", video_pruning_rate=rate), LogitsLog()
    small = Capacity(rows=2, kv_tokens=2048, pass_tokens=30)  # it cuts the span, and the tower's work
    engine = hybrid_engine(model, prompter, small, log) if name == "fast" else PlainEngine(model, log)
    job = make_job(prompter, clip, ROWS, sampling=sampling)
    outcomes = answer_all(engine, [job])
    return [(request, outcomes[request.key].tokens, log.of(outcomes[request.key])) for request in job.requests]


@pytest.mark.parametrize(("clip", "rate"), CASES.values(), ids=CASES)
def test_logits_and_prompt_lengths_are_those_of_transformers(processor, device, clip, rate):
    model, lengths = make_model().to(device), []
    model.video_pruning_rate = rate
    model.language_model.model.norm_f.register_forward_hook(lambda _, __, hidden: lengths.append(hidden.shape[-2]))
    fast, plain = (on_engine(name, model, processor, clip, rate, Sampling(3, 1.5)) for name in ("fast", "plain"))

    assert [tokens for _, tokens, _ in fast] == [tokens for _, tokens, _ in plain]
    for request, tokens, logits in fast + plain:
        expected = stock_logits(model, stock_inputs(processor, clip, QUESTIONS[request.key]), tokens)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        assert len(request.tokens) + len(tokens) - 1 == lengths[-1]


def test_bf16_ties_fall_as_in_transformers_and_the_host_never_waits(device):
    random = torch.Generator().manual_seed(0)
    video = (4 + torch.randn(12, 64, 32, generator=random)).to(device, torch.bfloat16)
    embed = torch.nn.Embedding(13, 32).requires_grad_(False).to(device, torch.bfloat16)
    span = torch.tensor([token for label in range(1, 13) for token in (label, *[0] * 64)][1:])
    expected, kept = embed(span.to(device)), torch.ones(len(span), dtype=torch.bool)
    expected[span == 0] = video.flatten(0, 1)
    kept[span == 0] = compute_retention_mask(video.flatten(0, 1), len(video), 0.5).cpu()

    watch = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    watch("error")
    try:
        pruned = pruned_span(video, span, embed, 0, 0.5)
    finally:
        watch("default")
    assert pruned.equal(expected[kept])


def test_the_context_need_hold_only_what_is_left(processor):
    model = make_model()
    whole = omni_prompter(model, processor).for_clips(LONG).prompt(ROWS[0]).request
    model.config.text_config.max_position_embeddings = len(whole.tokens) - 19
    assert omni_prompter(model, processor, video_pruning_rate=0.5).for_clips(LONG).prompt(ROWS[0])
    with pytest.raises(RowError, match=f"the prompt has {len(whole.tokens) - 10:,} tokens"):
        omni_prompter(model, processor, video_pruning_rate=0.25).for_clips(LONG).prompt(ROWS[0])


def test_one_load_takes_any_rate_on_both_engines_at_temporal_size_1(native, tmp_path):
    folded = helpers.fold(shutil.copytree(native, tmp_path / "folded"))
    runs = {"half": {"video_pruning_rate": 0.5}, "whole": {}}
    fast, plain = (assert_each_is_a_load_of_its_own(folded, runs, engine=name) for name in ("fast", "plain"))
    torch.testing.assert_close(fast.logits(), plain.logits(), atol=1e-4, rtol=0)


def test_pruned_features_are_shared_only_where_the_rate_the_labels_and_their_embeddings_are(native, tmp_path):
    running, pairs = Running(native), set()
    language = save_adapter(tmp_path / "a", native, [helpers.IN_PROJ])
    embeddings = save_adapter(tmp_path / "b", native, [helpers.IN_PROJ], ["language_model.backbone.embeddings.weight"])
    for rate in (0, 0.25, 0.5):
        for values in ({}, {"include_video_metadata": False}, {"adapter_path": language}, {"adapter_path": embeddings}):
            model, box = running.variant(video_pruning_rate=rate, **values), Features()
            running.logits(model, replace(running.job(model), features=box))
            pairs.add((model.towers, box.to(torch.device("cpu")).numpy().tobytes()))
    assert len(pairs) == len({towers for towers, _ in pairs}) == len({features for _, features in pairs}) == 7


def test_a_sweep_over_the_rate_equals_the_single_runs(native, tmp_path, monkeypatch):
    clip = write_clip(tmp_path / "clip.mp4", frames=40)
    data = write_rows(tmp_path / "rows.jsonl", [hf_row(clip, question) for question in QUESTIONS])
    common = {"model_path": native, "data_path": data, "base_output_dir": tmp_path, "max_new_tokens": 4}
    common |= {"device": "cpu", "batch_size": 2, "decode_workers": 1}
    alone = [
        read_rows(avlm.run(**common, video_pruning_rate=rate, inference_name=f"at {rate}").predictions)
        for rate in (0, 0.5)
    ]
    encoders, encode = [], OmniEncoder.encode
    monkeypatch.setattr(OmniEncoder, "encode", lambda own, *given: encoders.append(own) or encode(own, *given))
    sweep = avlm.run(**common, vary={"video_pruning_rate": [0, 0.5]})

    assert [read_rows(sweep.predictions / cell / "predictions.jsonl") for cell in sweep.cells] == alone
    assert alone[1][0]["prompt_tokens"] < alone[0][0]["prompt_tokens"]
    assert encoders == [encoders[0]] * 2  # one load


@pytest.mark.parametrize(
    "other", [{"engine": "megatron"}, {"trust_remote_code": True, "engine": "plain"}, {"model_name": "hf_vlm"}]
)
def test_what_cannot_prune_refuses(other):
    with pytest.raises(RefusedError, match=f"video_pruning_rate.*{next(iter(other))}"):
        helpers.family_of(make_spec(video_pruning_rate=0.5, **other))
