"""Resuming, in this process."""

import errno
import json
import os
import shutil
import threading
import time
from contextlib import closing
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import avlm
from avlm.engine.packed.runner import PackedRunner
from avlm.runs import heartbeat, lock
from avlm.runs.journal import Journal, JournalIndex
from avlm.runs.status import read_status
from tests.support import tiny_omni
from tests.support.inputs import hf_row, read_rows, write_rows


def journal_of(job):
    return job["base_output_dir"] / "infer/rank_results/rank_0.jsonl"


def stop_after(job, rows, monkeypatch, error, raised):
    append, saved = Journal.append, []

    def append_then_fail(journal, record):
        if len(saved) == rows:
            raise error
        saved.append(append(journal, record))

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(Journal, "append", append_then_fail)
        avlm.run(**job)


@pytest.mark.parametrize(
    "error, raised", [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), avlm.StoppedError)]
)
def test_a_stopped_run_goes_on_and_repeats_no_row(job, monkeypatch, error, raised):
    undisturbed = avlm.run(**job, inference_name="whole", resume=True).predictions.read_bytes()
    stop_after(job, 5, monkeypatch, error, raised)
    status = read_status(job["base_output_dir"] / "infer")
    assert (status.state, status.answered, status.left) == ("stopped", 5, 7)

    assert avlm.run(**job, resume=True).predictions.read_bytes() == undisturbed
    assert sorted(record["index"] for record in read_rows(journal_of(job))) == list(range(12))


def test_resuming_retries_only_the_failed_rows_once_their_clip_is_mended(job, tmp_path):
    (tmp_path / "2.mp4").rename(tmp_path / "away.mp4")
    assert avlm.run(**job).failed == 3
    (tmp_path / "away.mp4").rename(tmp_path / "2.mp4")
    assert avlm.run(**job, resume=True).failed == 0
    assert sorted(record["index"] for record in read_rows(journal_of(job))[12:]) == [2, 6, 10]
    assert "load" not in avlm.run(**job, resume=True).seconds


@given(st.integers(1, 60))
def test_a_journal_torn_anywhere_loses_only_its_last_record(tmp_path_factory, cut):
    folder = tmp_path_factory.mktemp("torn")
    records = [
        {"index": n, "inference_status": "success", "finish_reason": "stop", "text": "界é" * 5} for n in range(3)
    ]
    for batch in (records[:2], records[2:]):
        journal = Journal(folder, 0)
        for record in batch:
            journal.append(record)
        journal.close()
        path = folder / "rank_results/rank_0.jsonl"
        if len(batch) == 2:
            path.write_bytes(path.read_bytes()[:-cut])
    kept = [json.loads(line) for line in JournalIndex(folder, 3).lines()]
    assert kept == (records if cut == 1 else [records[0], records[2]])


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4), st.booleans(), st.text(), st.integers(0, 60))))
def test_after_any_writes_and_tears_each_row_has_an_answer_if_one_was_saved_whole(tmp_path_factory, writes):
    folder, whole = tmp_path_factory.mktemp("journals"), []
    for rank, index, answered, text, cut in writes:
        record = {"index": index, "inference_status": "success" if answered else "failed", "finish_reason": None}
        with mock.patch("os.fsync"), closing(Journal(folder, rank)) as journal:
            journal.append(record := record | {"text": text})
        if cut > 30:
            path = folder / f"rank_results/rank_{rank}.jsonl"
            os.truncate(path, path.stat().st_size - (cut - 29))
        else:
            whole.append(record)

    kept = [json.loads(line) for line in JournalIndex(folder, 5).lines()]
    assert [record["index"] for record in kept] == sorted({record["index"] for record in whole})
    assert all(record in whole for record in kept)
    answered = [
        {record["index"] for record in some if record["inference_status"] == "success"} for some in (kept, whole)
    ]
    assert answered[0] == answered[1]


def test_whatever_would_mix_two_runs_is_refused_by_name(job, tmp_path, native):
    job["model_path"] = shutil.copytree(native, tmp_path / "model")
    job["max_inference_samples"] = 4
    before = avlm.run(**job).predictions.read_bytes()

    def assert_refused(message, **changes):
        with pytest.raises(avlm.RefusedError, match=message):
            avlm.run(**job | changes, resume=True)

    assert_refused("video_fps was 2.0 and is 1.0; reasoning was False and is True", video_fps=1, reasoning=True)
    assert_refused("dtype was float32 and is bfloat16", dtype="bfloat16")
    assert_refused("selected rows", max_inference_samples_seed=1)
    moved = {"model_path": native, "data_path": shutil.copy(job["data_path"], tmp_path / "copy.jsonl"), "batch_size": 2}
    assert avlm.run(**job | moved, resume=True).predictions.read_bytes() == before

    tiny_omni.save_native(job["model_path"], tiny_omni.make_model(seed=1))
    assert_refused("the weights")
    write_rows(job["data_path"], [hf_row("0.mp4", "New?"), *read_rows(job["data_path"])])
    assert_refused("the content of data_path changed")


def test_the_old_tools_rank_files_are_explained_and_kept(job):
    old = journal_of(job).with_suffix(".json")
    old.parent.mkdir(parents=True)
    old.write_text("{}")
    with pytest.raises(avlm.RefusedError, match=r"rank_0\.json is from the earlier inference tool"):
        avlm.run(**job, resume=True)
    avlm.run(**job, max_inference_samples=1)
    assert len(list(old.parents[1].glob("previous/*/rank_results/rank_0.json"))) == 1


def test_reproducible_gives_a_clip_the_same_passes_in_any_company_and_after_a_resume(job, monkeypatch):
    job |= {"reproducible": True, "dtype": "bfloat16", "decode_workers": 3}
    passes, launch = set(), PackedRunner.launch

    def note_pass(runner, plan):
        passes.add(
            tuple((row.request.row, segment.offset, segment.length) for row, segment in plan.steps + plan.suffixes)
        )
        return launch(runner, plan)

    monkeypatch.setattr(PackedRunner, "launch", note_pass)
    undisturbed = avlm.run(**job, inference_name="whole").predictions.read_bytes()
    undisturbed_passes = set(passes)
    assert all(len({index % 4 for index, *_ in rows}) == 1 for rows in passes)

    stop_after(job, 4, monkeypatch, KeyboardInterrupt(), KeyboardInterrupt)
    assert avlm.run(**job, resume=True).predictions.read_bytes() == undisturbed
    assert passes == undisturbed_passes
    assert len(read_rows(journal_of(job))) == 12


def test_a_live_run_holds_its_folder(job):
    with lock.hold(job["base_output_dir"] / "infer"), pytest.raises(avlm.RefusedError, match="another run is writing"):
        avlm.run(**job)


def test_a_run_on_another_node_holds_the_folder_for_as_long_as_it_beats(tmp_path, monkeypatch):
    """There its lock may be invisible."""
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.3)
    monkeypatch.setattr(heartbeat, "DEAD_SECONDS", 1)
    elsewhere = heartbeat.HeartbeatFile(tmp_path, rank=0)
    elsewhere.beat.host = "node17"
    with elsewhere, pytest.raises(avlm.RefusedError, match="on node17"), lock.hold(tmp_path):
        pass
    killed = heartbeat.Heartbeat(rank=0, host="node17", state="answering", time=time.time())
    (tmp_path / "status/rank_0.json").write_text(killed.model_dump_json())
    with lock.hold(tmp_path):
        assert heartbeat.read_heartbeats(tmp_path) == []


def test_a_beat_that_the_file_system_shows_late_still_holds_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    elsewhere = heartbeat.HeartbeatFile(tmp_path, rank=0)
    elsewhere.beat.host = "node17"
    elsewhere.announce("answering")
    threading.Timer(0.5, elsewhere.announce, ["answering"]).start()
    with pytest.raises(avlm.RefusedError, match="on node17"), lock.hold(tmp_path):
        pass


def test_a_lock_that_a_dead_node_left_behind_does_not_block(tmp_path):
    with lock.hold(tmp_path):
        (tmp_path / "status/lock").write_text("node17")
        with lock.hold(tmp_path):
            assert (tmp_path / "status/lock").read_text() == "node17"
