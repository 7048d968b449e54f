"""Whole runs in this process, from files to files."""

import json
import sys

import pytest
import torch

import avlm
from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.paths import MediaRef
from avlm.media.pool import DecodePool
from avlm.media.reader import read_clip
from avlm.runs.records import Answer, make_record
from tests.driver.conftest import QUESTIONS
from tests.support import tiny_omni, tiny_vlms
from tests.support.inputs import frame_rule, hf_row, question_row, read_rows, write_clip, write_rows

RECORD_KEYS = [
    "index",
    "id",
    "class",
    "super_category",
    "fine_category",
    "evaluation_type",
    "video-sound",
    "start_time",
    "end_time",
    "ground_truth",
    "prediction",
    "inference_status",
    "conversations",
    "reasoning_trace",
    "metadata",
    "finish_reason",
    "error",
    "prompt_tokens",
    "generated_tokens",
    "frame_indices",
    "used_audio",
]


def answers(job, **changes):
    records = read_rows(avlm.run(**job | changes).predictions)
    assert [record["error"] for record in records if record["error"]] == []
    return [record["prediction"] for record in records]


def stock_text(model, processor, inputs, max_new_tokens=6):
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def test_a_run_gives_stock_answers_in_input_order_and_decodes_each_clip_once(job, tmp_path, processor, monkeypatch):
    decoded, read = [], DecodePool.read
    monkeypatch.setattr(
        DecodePool, "read", lambda pool, path, options: decoded.append(path) or read(pool, path, options)
    )
    summary = avlm.run(**job)
    records = read_rows(summary.predictions)

    assert len(decoded) == len(set(decoded)) == 4
    assert (summary.rows, summary.answered, summary.failed) == (12, 12, 0)
    assert summary.truncated == sum(record["finish_reason"] == "length" for record in records) > 0
    assert [list(record) for record in records] == [RECORD_KEYS] * 12
    assert len({record["prediction"] for record in records}) > 6
    model = tiny_omni.make_model()
    for index, record in enumerate(records):
        clip = read_clip(str(tmp_path / f"{index % 4}.mp4"), MediaOptions(FrameRule(2, 128), sampling_rate=16000))
        inputs = tiny_omni.stock_inputs(processor, clip, QUESTIONS[index // 4])
        assert (record["index"], record["id"]) == (index, f"{index % 4}-{index // 4}")
        assert record["reasoning_trace"] == stock_text(model, processor, inputs)
        assert (record["prompt_tokens"], record["frame_indices"]) == (inputs["input_ids"].shape[1], clip.frame_indices)
        assert record["used_audio"] == (index % 2 == 0)
    array = summary.predictions.with_suffix(".json").read_text(encoding="utf-8")
    assert array == json.dumps(records, indent=2, ensure_ascii=False) + "\n"


def test_the_media_settings_reach_the_decoder(job, monkeypatch):
    asked, read = [], DecodePool.read
    monkeypatch.setattr(
        DecodePool, "read", lambda pool, path, options: asked.append(options) or read(pool, path, options)
    )
    job |= {"max_inference_samples": 1, "video_fps": 2.9}
    answers(job)
    answers(job, preprocessing="legacy", resize=True, include_audio=False, max_video_frames=3)
    assert [options.showing(MediaRef("")) for options in asked] == [
        MediaOptions(
            FrameRule(2.9, 128),
            "pyav",
            jpeg_round_trip=False,
            square=False,
            sampling_rate=16000,
            seconds_in_context=327.68,
        ),
        MediaOptions(frame_rule(2.9, 3, "legacy"), "pyav", jpeg_round_trip=True, square=True, sampling_rate=None),
    ]


def test_penalties_change_the_answers_and_both_engines_agree(job):
    job |= {"max_inference_samples": 5}
    assert (
        answers(job)
        != answers(job, repetition_penalty=0.1)
        != answers(job, repetition_penalty=0.1, no_repeat_ngram_size=1)
    )
    everything = {
        "single_line": True,
        "include_video_metadata": False,
        "repetition_penalty": 0.1,
        "no_repeat_ngram_size": 2,
    }
    assert answers(job, **everything) == answers(job, **everything, engine="plain")


def test_bad_rows_fail_alone_in_their_places(job, tmp_path):
    good = answers(job)
    (tmp_path / "empty.mp4").touch()
    bad = {
        "No such file": hf_row("absent.mp4", "?"),
        "is empty": hf_row("empty.mp4", "?"),
        "null": hf_row("nul\0.mp4", "?"),
        "context is 4,096": hf_row("0.mp4", "x" * 5000),
        "no user turn": {"video": "0.mp4", "conversations": [{"from": "gpt", "value": "Yes"}]},
    }
    text_only = {"conversation": [{"role": "user", "content": "Hello?"}]}
    write_rows(job["data_path"], [*bad.values(), *read_rows(job["data_path"]), text_only])
    summary = avlm.run(**job)
    records = read_rows(summary.predictions)

    assert (summary.rows, summary.answered, summary.failed) == (18, 13, 5)
    for cause, record in zip(bad, records, strict=False):
        assert (record["inference_status"], record["prediction"], list(record)) == ("failed", "", RECORD_KEYS)
        assert cause in record["error"]
    assert [record["prediction"] for record in records[5:17]] == good
    assert (records[17]["inference_status"], records[17]["frame_indices"]) == ("success", [])


def test_an_earlier_run_is_moved_aside_but_not_by_a_refused_one(job, tmp_path):
    first = avlm.run(**job, max_inference_samples=2).predictions
    content, folder = first.read_bytes(), first.parent
    (folder / "mcq").mkdir()
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(avlm.RefusedError, match="audio_sampling_rate"):
        avlm.run(**job, audio_sampling_rate=8000)
    with pytest.raises(avlm.RefusedError, match="none of the 4 clips exists"):
        avlm.run(**job, video_root=tmp_path / "elsewhere")
    assert not (folder / "previous").exists()

    for rows in (3, 1):
        assert len(read_rows(avlm.run(**job, max_inference_samples=rows).predictions)) == rows
    oldest, _ = sorted((folder / "previous").iterdir())
    assert (oldest / "predictions.jsonl").read_bytes() == content
    assert [(oldest / "mcq").exists(), (folder / "mcq").exists(), (folder / "notes.txt").exists()] == [
        True,
        False,
        True,
    ]


def test_a_run_opens_with_its_sources_and_records_them(job, monkeypatch, capsys):
    monkeypatch.setenv("MODEL_PATH", str(job.pop("model_path")))
    summary = avlm.run(**job, max_inference_samples=1)
    lines = capsys.readouterr().err.splitlines()
    info = json.loads((summary.predictions.parent / "run_info.json").read_text())

    assert (lines[1].split()[0], lines[1].split()[-1]) == ("model_path", "[$MODEL_PATH]")
    assert (info["format_version"], info["sources"]["model_path"], info["settings"]["max_new_tokens"]) == (
        2,
        "$MODEL_PATH",
        6,
    )
    assert info["attempts"][0]["outcome"] == "finished"
    assert {"load", "answer", "merge"} <= set(info["attempts"][0]["seconds"])


def test_the_prediction_is_what_follows_the_last_end_of_thinking():
    record = make_record(question_row(0, "?"), None, Answer("a</think>b</think>\n (B) \n", "stop", 9))
    assert (record["prediction"], record["reasoning_trace"]) == ("(B)", "a</think>b</think>\n (B) \n")


def test_a_thought_that_was_cut_off_is_no_prediction(job):
    records = read_rows(avlm.run(**job, reasoning=True).predictions)
    cut = [row for row in records if row["finish_reason"] == "length" and "</think>" not in row["reasoning_trace"]]
    assert {row["prediction"] for row in cut} == {""}
    assert any(row["reasoning_trace"] for row in cut)
    assert Answer("<think>it is A", "length", 5).prediction == ""
    assert Answer("so</think>(B) the", "length", 5, began_thinking=True).prediction == "(B) the"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_allocated_gpus_that_do_not_work_are_not_replaced_by_the_cpu(job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0,1")
    with pytest.raises(avlm.RefusedError, match="GPUs were allocated"):
        avlm.run(**job | {"device": "auto"})


def test_rows_of_both_forms_keep_their_ids_and_metadata(job, tmp_path):
    (tmp_path / "set 1").mkdir()
    metadata = {"score": {"games": [4, 3], "points": "40-AD"}, "server": "Zoë", "shots": [{"side": None}]}
    turns = [{"from": "human", "value": "<video-sound>\nWho won?"}, {"from": "gpt", "value": "Ann"}]
    rows = [
        hf_row(write_clip(tmp_path / "set 1/a.mp4").relative_to(tmp_path), "Who won?", id="a_1", metadata=metadata),
        {"id": 2, "video-sound": "set 1/a.mp4", "conversations": turns, "metadata": metadata, "start_time": 1.5},
        {"id": "a_1", "video": "set 1/a.mp4", "conversations": turns},
    ]
    records = read_rows(avlm.run(**job | {"data_path": write_rows(tmp_path / "both.jsonl", rows)}).predictions)
    assert [(r["id"], r["metadata"], r["error"]) for r in records] == [(r["id"], r.get("metadata"), None) for r in rows]


@pytest.mark.parametrize("make, falls_back", [(tiny_vlms.make_smolvlm, False), (tiny_vlms.make_qwen2_vl, True)])
def test_hf_vlm_gives_stock_answers_and_says_when_it_cannot_fork(job, tmp_path, capsys, make, falls_back):
    model, processor = make()
    given = answers(job, model_name="hf_vlm", model_path=tiny_vlms.save(tmp_path / "model", model, processor))

    assert ("falling back to the plain engine" in capsys.readouterr().err) == falls_back
    clips = [read_clip(str(tmp_path / f"{clip}.mp4"), MediaOptions(FrameRule(2, 128))) for clip in range(4)]
    inputs = [tiny_vlms.stock_inputs(processor, clip, question) for question in QUESTIONS for clip in clips]
    assert given == [stock_text(model, processor, row_inputs) for row_inputs in inputs]


def test_hf_vlm_refuses_a_checkpoint_that_lacks_a_weight(job, tmp_path):
    model, processor = tiny_vlms.make_smolvlm()
    del model.model.connector
    with pytest.raises(avlm.RefusedError, match=r"nothing for these weights.*connector"):
        avlm.run(**job | {"model_name": "hf_vlm", "model_path": tiny_vlms.save(tmp_path / "model", model, processor)})


def test_a_third_partys_loader_plugs_in_by_entry_point(job, tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "acme-1.0.dist-info").mkdir(parents=True)
    (site / "acme-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (site / "acme-1.0.dist-info/entry_points.txt").write_text("[avlm.loaders]\nacme = acme_loader:load\n")
    (site / "acme_loader.py").write_text(
        "import torch\n"
        "from tests.support.tiny_vlms import make_smolvlm\n"
        "def load(path, *, device, dtype):\n"
        "    model, processor = make_smolvlm()\n"
        "    model.lm_head.weight.data = torch.load(path / 'head.pt')\n"
        "    return model.to(device, dtype), processor\n"
    )
    model, processor = tiny_vlms.make_smolvlm()
    model.lm_head.weight.data *= -1
    torch.save(model.lm_head.weight.data, site / "head.pt")
    with pytest.raises(avlm.RefusedError, match="not a loader; use nemotron_omni_hf"):
        avlm.run(**job, model_name="acme")

    monkeypatch.syspath_prepend(site)
    expected = answers(job, model_name="hf_vlm", model_path=tiny_vlms.save(tmp_path / "model", model, processor))
    assert answers(job, model_name="acme", model_path=site) == expected
    del sys.modules["acme_loader"]
