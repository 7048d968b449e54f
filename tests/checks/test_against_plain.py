import re
import weakref
from dataclasses import replace
from itertools import pairwise

import pytest

from avlm.engine.packed.layers import Mamba
from avlm.engine.packed.stack import LayerStack
from avlm.errors import RefusedError
from avlm.families.omni import resident
from avlm.families.omni.towers import OmniEncoder
from tests.checks.test_preflight import figure
from tests.support import tiny_vlms
from tests.support.inputs import hf_row, write_clip, write_rows


def forget_state_while_decoding(monkeypatch):
    call = Mamba.__call__

    def call_and_forget(layer, x, batch):
        output = call(layer, x, batch)
        layer._conv_states.zero_()
        return output

    monkeypatch.setattr(Mamba, "__call__", call_and_forget)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_verdict_allows_for_rounding_but_not_for_lost_state(check, dtype, monkeypatch):
    sound = check("--against=plain", dtype=dtype)
    assert sound.exit_code == 0, sound.output
    assert figure(sound, "verdict").startswith("the engines agree")
    assert figure(sound, "same answers").endswith("of 9")
    assert ("rounding alone" in sound.stdout) == (dtype == "bfloat16")

    forget_state_while_decoding(monkeypatch)
    broken = check("--against=plain", dtype=dtype)
    assert (broken.exit_code, figure(broken, "verdict").startswith("the engines disagree")) == (2, True), broken.output


def test_answers_that_part_are_still_compared_at_every_step(check, monkeypatch):
    def steps(result):
        return re.findall(r"^\d+ +(\d+) ", result.stdout, re.MULTILINE)

    whole = steps(check("--against=plain", max_new_tokens=8))
    forget_state_while_decoding(monkeypatch)
    broken = check("--against=plain", max_new_tokens=8)
    assert figure(broken, "same answers") != "9 of 9"
    assert steps(broken) == whole and len(whole) == 9


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_in_only_the_first_token_is_found(check, dtype, monkeypatch):
    lead = LayerStack.lead

    def end_each_prompt_a_token_early(stack, x, layout, batch):
        early = [min(last, max(before + 1, last - 1)) for before, last in pairwise([-1, *batch.last_tokens.tolist()])]
        return lead(stack, x, layout, replace(batch, last_tokens=batch.last_tokens.new_tensor(early)))

    monkeypatch.setattr(LayerStack, "lead", end_each_prompt_a_token_early)
    result = check("--against=plain", dtype=dtype)
    assert figure(result, "verdict").startswith("the engines disagree"), result.stdout


def test_half_precision_without_a_clip_can_agree_but_not_disagree(check, job, monkeypatch):
    write_rows(job["data_path"], [{"conversation": [{"role": "user", "content": "What is a let?"}]}])
    job["text_only"] = True
    assert figure(check("--against=plain", dtype="bfloat16"), "verdict").startswith("the engines agree")
    forget_state_while_decoding(monkeypatch)
    broken = check("--against=plain", dtype="bfloat16")
    assert (broken.exit_code, figure(broken, "verdict").startswith("inconclusive: no row has a clip")) == (2, True)


def test_a_fault_in_only_the_one_clip_with_sound_is_found(check, job, tmp_path, monkeypatch):
    clips = [write_clip(tmp_path / f"{n}.mp4", frames=10, sound=n == 5, seed=n) for n in range(6)]
    write_rows(job["data_path"], [hf_row(clip, "Who?" * n) for clip in clips for n in (1, 2, 3, 4)])
    encode = OmniEncoder.encode

    def encode_backwards(encoder, media, *arguments):
        frames = media["frames"].flip(0) if "input_features" in media else media["frames"]
        return encode(encoder, {**media, "frames": frames}, *arguments)

    monkeypatch.setattr(OmniEncoder, "encode", encode_backwards)
    result = check("--against=plain", dtype="bfloat16", max_new_tokens=2)
    assert figure(result, "clips") == "3, 1 with sound"
    assert figure(result, "verdict").startswith("the engines disagree"), result.stdout


def test_the_first_model_is_freed_before_the_second_is_loaded(check, monkeypatch):
    weights, alive, allocate = [], [], resident.allocate_model

    def allocate_and_note(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        model = allocate(*arguments)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(resident, "allocate_model", allocate_and_note)
    assert check("--against=plain", max_inference_samples=1, repetition_penalty=1.5).exit_code == 0
    assert alive == [0, 0]


def test_a_forked_model_is_compared_and_one_that_falls_back_is_refused(check, tmp_path):
    values = {"model_name": "hf_vlm", "max_inference_samples": 5}
    forked = check("--against=plain", model_path=tiny_vlms.save(tmp_path / "a", *tiny_vlms.make_smolvlm()), **values)
    assert figure(forked, "verdict") == "the engines agree"
    with pytest.raises(RefusedError, match="nothing to compare"):
        check("--against=plain", model_path=tiny_vlms.save(tmp_path / "b", *tiny_vlms.make_qwen2_vl()), **values)


def test_a_split_model_is_refused(check):
    with pytest.raises(RefusedError, match="compared on one rank"):
        check("--against=plain", expert_model_parallel_size=2)
