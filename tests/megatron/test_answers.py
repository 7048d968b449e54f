"""Megatron's cached logits against the fast engine's, at every step."""

import shutil

import pytest

from tests.checkpoints.test_megatron import edit_run_config
from tests.megatron.conftest import BASE, ITERATION
from tests.megatron.runs import EP, ETP, TOLERANCE, TP, largest_gap
from tests.support.inputs import hf_row, write_clip, write_rows
from tests.support.several_media import write_rows_of_every_kind

SPREAD = {"fsdp_sharding_strategy": "optim_grads_params"}


@pytest.mark.parametrize(
    ("base", "adapter"),
    [(BASE, "b08_dist_loraall_tp2ep2etp1"), ("b08_fsdp_base_tp2ep1etp1", "b08_fsdp_loraall_tp1ep2etp1")],
)
def test_avlm_run_with_a_live_adapter_at_tp_2_and_ep_2(new_run, base, adapter):
    run = new_run("megatron", base, adapter).by_command(**{TP: 2, EP: 2})
    assert largest_gap(run, new_run("fast", base, adapter).on_the_fast_engine()) < TOLERANCE
    assert run.noted("tokens", rank=1) == run.noted("tokens", rank=0)


@pytest.mark.parametrize(
    ("base", "adapter", "ranks", "split"),
    [
        ("b05_dist_base_tp2ep2etp1", "b05_dist_lora_tp2ep2etp1", 1, {}),
        ("b05_dist_base_tp2ep2etp1", "b05_fsdp_lora_tp2ep2etp1", 2, {TP: 2}),
        ("b05_fsdp_base_tp2ep2etp1_dp2", "b05_fsdp_lora_tp2ep2etp1", 1, {}),
        ("b05_fsdp_base_tp1ep2etp1_split", "b05_fsdp_lora_tp1ep2etp1", 2, SPREAD),
        ("b08_fsdp_base_tp1ep2etp1_master", "b08_dist_loraexp_tp1ep2etp1", 2, {EP: 2}),
        ("b08_fsdp_base_tp2ep1etp1", "b05_fsdp_lora_tp1ep2etp1", 2, {TP: 2, ETP: 2}),
        (BASE, None, 4, {EP: 2, ETP: 2}),
        (BASE, "b08_dist_loraall_tp2ep2etp1", 4, SPREAD),
    ],
)
def test_any_save_loads_at_any_split(new_run, base, adapter, ranks, split):
    run = new_run("megatron", base, adapter).on_megatron(ranks, **split)
    assert largest_gap(run, new_run("fast", base, adapter).on_the_fast_engine()) < TOLERANCE


def test_encoders_run_once_a_clip_and_a_new_token_costs_one_step(new_run):
    run = new_run("megatron").on_megatron()
    assert (len(run.noted("vision")), len(run.noted("sound"))) == (3, 2)
    expected = [[record["prompt_tokens"], *[1] * (record["generated_tokens"] - 1)] for record in run.records]
    assert sorted(run.noted("tokens")) == sorted(length for passes in expected for length in passes)
    assert largest_gap(run, new_run("fast").on_the_fast_engine()) < TOLERANCE


def test_images_sound_alone_and_several_media_on_a_split_replica(new_run, tmp_path):
    rows = {"data_path": write_rows_of_every_kind(tmp_path)}
    run = new_run("megatron", **rows).on_megatron(2, **{TP: 2})
    assert [record["error"] for record in run.records] == [None] * 6
    assert largest_gap(run, new_run("fast", **rows).on_the_fast_engine()) < TOLERANCE


def test_samples_and_choices_are_the_fast_engines(new_run, tmp_path):
    rows = [hf_row(write_clip(tmp_path / "clip.mp4"), "In or out?\n(A) in\n(B) out", evaluation_type="mcq")]
    asked = {"temperature": 0.8, "top_p": 0.9, "samples": 2, "choice_probs": True}
    asked["data_path"] = write_rows(tmp_path / "rows.jsonl", rows)
    (record,) = new_run("megatron", **asked).on_megatron(2, **{TP: 2}).records
    (expected,) = new_run("fast", **asked).on_the_fast_engine().records
    assert len({sample["prediction"] for sample in record["samples"]}) == 2
    for sample, same in zip(record["samples"], expected["samples"], strict=True):
        assert sample["prediction"] == same["prediction"]
        assert sample["choice_probs"] == pytest.approx(same["choice_probs"], abs=TOLERANCE)
        assert sample["choice_mass"] == pytest.approx(same["choice_mass"], rel=TOLERANCE)


def test_a_split_rank_holds_only_its_share(new_run):
    whole = new_run("whole", max_inference_samples=1).on_megatron().noted("weights")
    assert new_run("split", max_inference_samples=1).on_megatron(2, **SPREAD).noted("weights") < whole


def test_settings_that_change_answers_are_followed(new_run):
    changes = {"vision_projector_activation": "relu", "repetition_penalty": 1.7, "no_repeat_ngram_size": 1}
    fast = new_run("fast", **changes).on_the_fast_engine()
    assert largest_gap(new_run("megatron", **changes).on_megatron(), fast) < TOLERANCE


def test_the_audio_towers_scale_is_followed(new_run):
    values = {"audio_scale_input": True, "max_inference_samples": 1}
    run, fast = new_run("megatron", **values).on_megatron(), new_run("fast", **values).on_the_fast_engine()
    assert largest_gap(run, fast) < TOLERANCE
    unscaled = new_run("unscaled", max_inference_samples=1).on_the_fast_engine()
    assert (run.logits(run.records[0])[0] - unscaled.logits(unscaled.records[0])[0]).abs().max() > 10 * TOLERANCE


def test_positions_that_training_stretched_are_stretched_on_both_engines(new_run, tiny, tmp_path):
    name = "b08_dist_loraall_tp2ep2etp1"
    adapter = shutil.copytree(tiny / "megatron" / name / ITERATION, tmp_path / "adapter")
    edit_run_config(adapter, "model", radio_interpolate_only_cpe=True)
    run = new_run("megatron", adapter=adapter).on_megatron()
    assert largest_gap(run, new_run("fast", adapter=adapter).on_the_fast_engine()) < TOLERANCE
    cropped = new_run("cropped", adapter=name).on_the_fast_engine()
    assert (run.logits(run.records[0])[0] - cropped.logits(cropped.records[0])[0]).abs().max() > 10 * TOLERANCE


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.2), ("float16", 0.04)])
def test_half_precision_rounds_the_first_logits_and_no_more(new_run, dtype, tolerance):
    """Later steps may follow another token."""
    adapter = "b08_dist_loraall_tp2ep2etp1"
    run = new_run("megatron", adapter=adapter, dtype=dtype).on_megatron()
    fast = new_run("fast", adapter=adapter).on_the_fast_engine()
    gaps = [
        (run.logits(ours)[0] - fast.logits(theirs)[0]).abs().max()
        for ours, theirs in zip(run.records, fast.records, strict=True)
    ]
    assert 1e-3 < sorted(gaps)[len(gaps) // 2] < tolerance
