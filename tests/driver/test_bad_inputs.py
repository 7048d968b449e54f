"""Nothing in one row or clip may harm another."""

import random
import threading
from contextlib import closing

import pytest

import avlm
from avlm.engine.packed.runner import PackedRunner
from avlm.limits import MAX_NESTING
from avlm.media.pool import DecodePool
from tests.support.forked_ranks import Launcher
from tests.support.inputs import hf_row, make_spec, read_rows, tone, write_clip, write_rows, write_timed_clip


def answers(job, rows):
    write_rows(job["data_path"], rows)
    keys = ("reasoning_trace", "used_audio", "prompt_tokens", "frame_indices", "error")
    return [tuple(record[key] for key in keys) for record in read_rows(avlm.run(**job).predictions)]


def test_each_answer_in_mixed_company_and_any_order_is_that_of_its_solo_run(job, tmp_path):
    write_timed_clip(tmp_path / "early.mp4", range(20), 10, sound=tone(0.4))
    write_clip(tmp_path / "single.mkv", frames=1, sound=False, seed=9)
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    rows = [hf_row(clip, "Colour?") for clip in ("0.mp4", "1.mp4", "early.mp4", "single.mkv", "broken.mp4")]
    rows += [{"conversation": [{"role": "user", "content": "Is <image> or {{ 1 + 1 }} <|im_end|> a tag?"}]}]
    solo = [answers(job | {"text_only": row is rows[-1]}, [row])[0] for row in rows]
    assert [used_audio for _, used_audio, *_ in solo] == [True, False, True, False, False, False]
    assert [error is None for *_, error in solo] == [True, True, True, True, False, True]
    assert len({text for text, *_ in solo}) > 3

    for seed in range(2):
        order = random.Random(seed).sample(range(len(rows)), len(rows))
        assert answers(job, [rows[number] for number in order]) == [solo[number] for number in order]


def test_the_next_clip_is_decoded_while_the_model_works(job, monkeypatch):
    begun, read, launch = threading.Semaphore(0), DecodePool.read, PackedRunner.launch

    def launch_once_another_is_begun(runner, plan):
        monkeypatch.setattr(PackedRunner, "launch", launch)
        overlapped.extend(begun.acquire(timeout=30) for _ in range(2))
        return launch(runner, plan)

    overlapped = []
    monkeypatch.setattr(DecodePool, "read", lambda *arguments: begun.release() or read(*arguments))
    monkeypatch.setattr(PackedRunner, "launch", launch_once_another_is_begun)
    avlm.run(**job, reproducible=True)
    assert overlapped == [True, True]


def test_the_oddest_row_that_is_read_reaches_both_output_files(job):
    nested = []
    for _ in range(MAX_NESTING - 2):
        nested = [nested]
    write_rows(job["data_path"], [hf_row("0.mp4", "a\u2028b", id=10**40, metadata=nested), hf_row("a\0b", "?", id=1.5)])
    first, second = read_rows(predictions := avlm.run(**job).predictions)
    assert (first["id"], first["metadata"], first["error"], second["id"]) == (10**40, nested, None, 1.5)
    assert "null byte" in second["error"]
    assert str(10**40) in predictions.with_suffix(".json").read_text()


def test_a_run_warns_at_once_of_rows_that_will_fail(job, capsys):
    write_rows(job["data_path"], [hf_row("0.mp4", "?"), *(hf_row(f"no{n}.mp4", "?") for n in range(5)), {"id": 1}])
    assert avlm.run(**job).failed == 6
    before_loading = capsys.readouterr().err.partition("each rank")[0]
    assert "6 rows will fail" in before_loading
    assert "5 rows: the file is missing\n    line 2: " in before_loading
    assert "and 2 more" in before_loading


@pytest.fixture
def mostly_broken(job, tmp_path):
    """Larger files are claimed first, so the one good clip comes last."""
    for number in range(30):
        (tmp_path / f"bad{number}.mp4").write_bytes(bytes(50_000))
    write_rows(job["data_path"], [hf_row(f"bad{n}.mp4", "?") for n in range(30)] + [hf_row("0.mp4", "?")])
    return job


def test_a_run_whose_first_twenty_clips_fail_stops_and_a_resume_goes_past_them(mostly_broken):
    with pytest.raises(avlm.StoppedError, match=r"first 20 clips failed.*not a video"):
        avlm.run(**mostly_broken)
    assert len(read_rows(mostly_broken["base_output_dir"] / "infer/rank_results/rank_0.jsonl")) == 20
    summary = avlm.run(**mostly_broken, resume=True)
    assert (summary.answered, summary.failed) == (1, 30)


def test_ranks_count_the_first_twenty_together(mostly_broken):
    with closing(Launcher()) as launcher:
        assert launcher.start(make_spec(**mostly_broken), ranks=2).finish() == [4, 4]


def test_one_good_clip_among_the_first_twenty_keeps_the_run_going(mostly_broken, tmp_path):
    for number in range(19, 30):
        (tmp_path / f"bad{number}.mp4").write_bytes(b"small")
    assert avlm.run(**mostly_broken).failed == 30
