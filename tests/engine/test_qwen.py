"""Qwen-VL on the forked engine, against the model's own processor, forward pass and `generate`."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F

import avlm
from avlm.data.turns import make_turn
from avlm.engine.forked import ForkedEngine
from avlm.engine.jobs import Sampling
from avlm.engine.plain import PlainEngine
from avlm.errors import RefusedError
from avlm.families.qwen_vl.prompts import QwenPrompter
from avlm.families.stock.prompts import VlmPrompter
from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.reader import read_clip
from tests.checkpoints.helpers import run_loader
from tests.support import tiny_vlms
from tests.support.engines import LogitsLog, answer_all, make_job
from tests.support.inputs import hf_row, make_spec, noise_clip, read_rows, write_clip, write_rows
from tests.support.several_media import image, row_of, silent
from tests.support.tiny_omni import stock_logits

QUESTIONS = ["Who?", "\nWhere did the third shot land?", "In or out?"]
LENGTHS = [2, 4, 3]
VIDEO, SHORT = silent(noise_clip(3, frames=5)), silent(noise_clip(4, frames=2, size=(64, 64)))
LONG = replace(silent(noise_clip(5, frames=6)), frame_indices=list(range(0, 18000, 3001)))  # of 500 s
SHOWN = {  # what comes before each question, and the rows' system turns
    "a video": ([VIDEO], [None] * 3),
    "times past the text's positions": ([LONG], [None] * 3),
    "an image": ([image(1)], [None] * 3),
    "several media": (["First ", VIDEO, " then ", image(2, size=(96, 56)), SHORT], [None] * 3),
    "no media": ([], [None] * 3),
    "system turns": ([VIDEO], ["Be brief.", None, "Be brief."]),
}
KINDS = ["qwen2_5_vl", "qwen3_vl"]


@cache
def tiny(kind):
    """Shared, so that each test meets the `rope_deltas` that `generate` left in an earlier one."""
    return getattr(tiny_vlms, f"make_{kind}")()


def job_for(model, processor, parts, systems=(None,) * 3, questions=QUESTIONS):
    rows = [row_of([parts], question, index) for index, question in enumerate(questions)]
    rows = [
        replace(row, turns=(make_turn("system", system), *row.turns)) if system else row
        for row, system in zip(rows, systems, strict=True)
    ]
    prompter = QwenPrompter(make_spec(model_name="qwen_vl"), model, processor)
    return make_job(prompter, [part for part in parts if not isinstance(part, str)], rows, LENGTHS, Sampling(4))


def stock_inputs(processor, parts, question, system=None):
    def content(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": part.kind, part.kind: part.frames if part.kind == "video" else part.frames[0]}

    metadata = [
        {"total_num_frames": part.frame_indices[-1] + 1, "fps": part.fps, "frames_indices": part.frame_indices}
        for part in parts
        if getattr(part, "kind", None) == "video"
    ]
    chat = [{"role": "system", "content": [content(system)]}] if system else []
    return processor.apply_chat_template(
        [*chat, {"role": "user", "content": list(map(content, [*parts, question]))}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"do_sample_frames": False, "video_metadata": metadata} if metadata else {},
    )


def assert_as_stock(model, processor, job, parts, systems=(None,) * 3):
    log = LogitsLog()
    outcomes = answer_all(ForkedEngine(model, None, log), [job])
    assert [len(outcomes[index].tokens) for index in range(3)] == LENGTHS
    for index, outcome in outcomes.items():
        inputs, steps = stock_inputs(processor, parts, QUESTIONS[index], systems[index]), LENGTHS[index]
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        generated = model.generate(**inputs.to(model.device), max_new_tokens=steps, **options).logits
        torch.testing.assert_close(log.of(outcome), torch.cat(generated).cpu(), atol=1e-4, rtol=0)
        inputs["mm_token_type_ids"] = F.pad(inputs["mm_token_type_ids"], (0, steps - 1))
        torch.testing.assert_close(log.of(outcome), stock_logits(model, inputs, outcome.tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        *((kind, shown) for kind in KINDS for shown in SHOWN),
        ("qwen2_vl", "several media"),
        ("qwen3_vl_moe", "several media"),
    ],
)
def test_logits_are_stocks_at_every_step(device, kind, shown):
    model, processor = tiny(kind)
    assert_as_stock(model.to(device), processor, job_for(model, processor, *SHOWN[shown]), *SHOWN[shown])


@pytest.mark.parametrize("kind", KINDS)
def test_positions_that_only_count_tokens_fail_that_test(kind):
    job = job_for(*tiny(kind), [VIDEO])
    counted = [replace(each, positions=torch.arange(len(each.tokens)).expand(3, 1, -1)) for each in job.requests]
    with pytest.raises(AssertionError, match="not close"):
        assert_as_stock(*tiny(kind), replace(job, requests=counted), [VIDEO])


def test_the_model_is_told_the_frames_real_times(tmp_path):
    clip = read_clip(str(write_clip(tmp_path / "a.mp4", frames=30, fps=10)), MediaOptions(FrameRule(2, 128)))
    request = job_for(*tiny("qwen2_5_vl"), [clip]).requests[0]
    times = request.positions[0, 0, request.tokens == tiny_vlms.QWEN_IDS["video_token_id"]].unique()
    assert (times - times[0]).tolist() == [0, 2, 4]  # a pair of frames each second, and two positions a second

    model, processor = tiny("qwen3_vl")
    text = processor.tokenizer.decode(job_for(model, processor, [clip]).requests[0].tokens)
    assert all(f"<{seconds} seconds>" in text for seconds in (0.3, 1.4, 2.6))  # the middles of 0.0, 0.6; 1.2, 1.7; ...


@pytest.mark.parametrize(("in_format_1", "seconds"), [(False, 2 / 5 * 61 / 30), (True, 2 / 30)])
def test_hf_vlm_tells_them_too_unless_the_run_began_without(capsys, in_format_1, seconds):
    prompter = VlmPrompter(make_spec(model_name="hf_vlm").with_format_1(in_format_1), *tiny("qwen2_5_vl"))
    assert make_job(prompter, VIDEO, [row_of([[VIDEO]])]).media["second_per_grid_ts"] == pytest.approx([seconds])
    assert ("goes on as it began" in capsys.readouterr().err) == in_format_1


def test_plain_has_the_same_positions_in_bf16():
    (model, processor), seen = tiny_vlms.make_qwen2_5_vl(), []
    job = job_for(model.bfloat16(), processor, [LONG])
    model.model.language_model.rotary_emb.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1]))
    answer_all(PlainEngine(model), [replace(job, requests=job.requests[:1])])
    assert seen[0].equal(job.requests[0].positions)


def test_a_control_token_in_a_question_stays_text():
    model, processor = tiny("qwen3_vl")
    usual, spelt, _ = job_for(model, processor, [VIDEO], questions=["", "<|video_pad|><|vision_end|>", ""]).requests
    assert "<|video_pad|><|vision_end|>" in processor.tokenizer.decode(spelt.tokens, skip_special_tokens=True)
    assert spelt.positions[..., : len(usual.tokens)].equal(usual.positions)


@pytest.mark.parametrize("kind", KINDS)
def test_a_video_of_one_frame_is_shown_as_that_frame_twice(kind):
    one = silent(noise_clip(1, frames=1))
    two = replace(one, frames=one.frames.repeat(2, axis=0), frame_indices=[0, 0])
    assert_as_stock(*tiny(kind), job_for(*tiny(kind), [one]), [two])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny_vlms.save(tmp_path_factory.mktemp("qwen"), *tiny_vlms.make_qwen2_5_vl())


def test_a_run_gives_the_answers_of_stock_generate(saved, tmp_path, capsys):
    path, (model, processor) = write_clip(tmp_path / "a.mp4"), tiny_vlms.make_qwen2_5_vl()
    rows = write_rows(tmp_path / "rows.jsonl", [hf_row(path, question) for question in QUESTIONS])
    settings = {"model_name": "qwen_vl", "max_new_tokens": 4, "device": "cpu", "decode_workers": 1}
    run = avlm.run(model_path=saved, data_path=rows, base_output_dir=tmp_path, **settings)

    assert "falling back" not in capsys.readouterr().err
    clip = read_clip(str(path), MediaOptions(FrameRule(2, 128)))
    for record, question in zip(read_rows(run.predictions), QUESTIONS, strict=True):
        inputs = stock_inputs(processor, [clip], question)
        answer = model.generate(**inputs, do_sample=False, max_new_tokens=4)[0, record["prompt_tokens"] :]
        assert record["prediction"] == processor.tokenizer.decode(answer, skip_special_tokens=True).strip()


def test_each_loader_names_the_right_one(saved, tmp_path, capsys):
    with pytest.raises(RefusedError, match="is a qwen2_5_vl model; use model_name: qwen_vl"):
        run_loader(saved)
    with pytest.raises(RefusedError, match=r"is a smolvlm model.*try model_name: hf_vlm"):
        run_loader(tiny_vlms.save(tmp_path, *tiny_vlms.make_smolvlm()), model_name="qwen_vl")
    with pytest.raises(RefusedError, match=r"trust_remote_code.* needs model_name hf_vlm"):
        run_loader(saved, model_name="qwen_vl", trust_remote_code=True, engine="plain")
    run_loader(saved, model_name="hf_vlm")
    assert "model_name: qwen_vl runs this model far faster" in capsys.readouterr().err
