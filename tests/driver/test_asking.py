"""Whole runs that sample, think and give their choices' probabilities."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

import avlm
from avlm.driver.answers import AskedRow
from avlm.engine.jobs import Outcome, Request, Sampling, Thought
from avlm.engine.packed import stack
from avlm.runs.records import Shown
from tests.checkpoints.helpers import run_loader
from tests.driver.test_ranks import journal_lines, slow_down, wait_for_rows
from tests.support.forked_ranks import Launcher
from tests.support.inputs import hf_row, make_spec, question_row, read_rows, write_clip, write_rows

QUESTIONS = [("In or out?\n(A) in\n(B) out", "mcq"), ("Sum up.", "open_ended"), ("Pick one.", "mcq")]
CARD = {"temperature": 0.6, "top_p": 0.95, "samples": 3, "reasoning": True, "reasoning_budget": 5, "choice_probs": True}


@pytest.fixture(scope="module")
def asked(tmp_path_factory, native):
    """Settings for 24 rows on 8 clips, and the records of an undisturbed run."""
    folder = tmp_path_factory.mktemp("asked")
    clips = [write_clip(folder / f"{seed}.mp4", frames=10, seed=seed) for seed in range(8)]
    rows = [hf_row(clip, text, "(A) in", evaluation_type=kind) for text, kind in QUESTIONS for clip in clips]
    job = {"model_path": native, "data_path": write_rows(folder / "rows.jsonl", rows), "device": "cpu", **CARD}
    job |= {"max_new_tokens": 12, "dtype": "float32"}
    return job, read_rows(avlm.run(**job, base_output_dir=folder).predictions)


def assert_same_answers(records, expected):
    assert len(records) == len(expected)
    for record, other in zip(records, expected, strict=True):
        for sample, same in zip(record["samples"], other["samples"], strict=True):
            assert sample["reasoning_trace"] == same["reasoning_trace"]
            assert (sample.get("choice_probs") or {}) == pytest.approx(same.get("choice_probs") or {}, abs=1e-4)


def test_a_row_is_one_record_with_all_its_samples(asked):
    _, records = asked
    assert [record["index"] for record in records] == list(range(24))
    for record in records:
        assert len({sample["reasoning_trace"] for sample in record["samples"]}) == 3
        assert record["samples"][0].items() <= record.items()
    samples = [sample for record in records for sample in record["samples"]]
    shut = [sample for sample in samples if sample["thought_shut"]]
    assert len(shut) > len(samples) / 2 and {sample["thinking_tokens"] for sample in shut} == {5}
    assert all(sample["reasoning_trace"].endswith(sample["prediction"]) for sample in shut)
    assert all(sample["thinking_tokens"] <= 5 for sample in samples)

    with_options, open_ended, without_options = records[:8], records[8:16], records[16:]
    for record in (record for record in with_options if record["thought_shut"]):
        assert list(record["choice_probs"]) == ["A", "B"] and sum(record["choice_probs"].values()) == pytest.approx(1)
        assert 0 < record["choice_mass"] < 0.5
    assert not any("choice_probs" in record for record in open_ended)
    assert {(record["choice_probs"], record["choice_mass"]) for record in without_options} == {(None, None)}


def record_of(*outcomes):
    """Token 0 opens a thought, and 1 ends it. The limit is 3."""
    request = Request(None, [9], 0, Sampling(9), bool, thought=Thought(0, 1, is_open=True, limit=3))
    row = replace(question_row(0, "?"), fields={"evaluation_type": "mcq"})
    asked = AskedRow(row, Shown([], 1, [], False, opens_thought=True, asks_for_choices=True), request, len(outcomes))
    are_last = [asked.add(Outcome((0, sample), **fields)) for sample, fields in enumerate(outcomes)]
    assert are_last == [False] * (len(outcomes) - 1) + [True]
    return asked.record(SimpleNamespace(text=str))


def test_a_record_counts_each_thought_and_sums_the_letters():
    letters = {"A": math.log(0.1), "B": math.log(0.3)}
    record = record_of({"tokens": [5, 5, 5, 1], "choice_logprobs": letters}, {"tokens": [5, 1, 5]}, {"tokens": [5] * 3})
    thoughts = [(sample["thinking_tokens"], sample["thought_shut"]) for sample in record["samples"]]
    assert thoughts == [(3, True), (1, False), (3, False)]
    assert (record["choice_probs"], record["choice_mass"]) == (
        pytest.approx({"A": 0.25, "B": 0.75}),
        pytest.approx(0.4),
    )


def test_any_sample_that_fails_fails_its_row():
    record = record_of({"tokens": [5]}, {"error": "broken"})
    assert (record["inference_status"], record["error"], "samples" in record) == ("failed", "broken", False)


@pytest.mark.parametrize(
    ("changes", "keys"),
    [({}, 1 << 20), ({"max_new_tokens": 20480}, 1 << 22), ({"max_new_tokens": 20480, "reproducible": True}, 1 << 18)],
)
def test_long_answers_get_more_keys_unless_free_memory_must_not_matter(native, monkeypatch, changes, keys):
    monkeypatch.setattr(stack, "free_bytes", lambda _: 1 << 40)
    assert run_loader(native, **changes).start_engine().capacity.kv_tokens == keys


@pytest.mark.parametrize(
    ("ranks", "changes"), [(3, {"batch_size": 2}), (2, {"tensor_model_parallel_size": 2})], ids=["3 ranks", "split"]
)
def test_ranks_and_batch_size_change_no_text(asked, tmp_path, ranks, changes):
    job, expected = asked
    spec = make_spec(**job, **changes, base_output_dir=tmp_path)
    with closing(Launcher()) as launcher:
        assert launcher.start(spec, ranks).finish() == [0] * ranks
    assert_same_answers(read_rows(spec.run_dir / "predictions.jsonl"), expected)


def test_a_kill_changes_no_text(asked, tmp_path):
    job, expected = asked
    spec = make_spec(**job, base_output_dir=tmp_path, resume=True, batch_size=7)
    with closing(Launcher()) as launcher:
        wait_for_rows(launcher.start(spec, 1, partial(slow_down, 0.02)), spec.run_dir, 4)
        launcher.processes[0].kill()
        launcher.finish()
        assert 4 <= len(journal_lines(spec.run_dir)) < 24
        assert launcher.start(spec, 2, AVLM_LAUNCH_ID=2).finish() == [0, 0]
    assert_same_answers(read_rows(spec.run_dir / "predictions.jsonl"), expected)


def test_a_sweep_gives_each_cell_the_answers_of_its_own_run(asked, tmp_path):
    job, expected = asked
    summary = avlm.run(**job, base_output_dir=tmp_path, max_inference_samples=8, vary={"seed": [1, 0]})
    other, same = (read_rows(cell.predictions) for cell in summary.cells.values())
    assert_same_answers(same, expected[:8])
    assert all(one["reasoning_trace"] != two["reasoning_trace"] for one, two in zip(other, same, strict=True))
