"""What a run must not get wrong in silence, from the row to the run folder."""

import errno
import json
import shutil
import tempfile

import pytest

import avlm
from avlm.checks import preflight
from avlm.driver import job_leader
from avlm.evals.predictions import Predictions
from avlm.families.omni import loader as omni_loader
from avlm.runs.info import RunInfo
from avlm.runs.journal import Journal
from tests.checkpoints.helpers import edit_json
from tests.support.inputs import hf_row, read_rows, write_rows

ALONE = {"messages": [{"role": "user", "content": "Who?"}]}


@pytest.fixture
def never_loads(monkeypatch):
    monkeypatch.setattr(omni_loader, "load", lambda *_: pytest.fail("the model was loaded"))


@pytest.mark.parametrize(
    "rows, message",
    [
        ([ALONE | {"video_file": "0.mp4"}] * 2, "no row .* names a clip .*`video_file`"),
        ([ALONE | {"vid": 7}], "its keys are messages, vid.*text_only: true"),
        ([hf_row("0.mp4", "?", hint="Be brief."), hf_row("absent.mp4", "?")], "(?s)every row would fail.*`hint`"),
        ([hf_row("pointer.mp4", "?"), hf_row(".", "?")], "(?s)every row would fail.*Git LFS"),
    ],
)
def test_data_that_can_give_no_answer_is_refused_before_the_load(job, tmp_path, never_loads, rows, message):
    (tmp_path / "pointer.mp4").write_text("version https://git-lfs")
    write_rows(job["data_path"], rows)
    with pytest.raises(avlm.RefusedError, match=message):
        avlm.run(**job)


def test_past_the_rows_that_are_parsed_beforehand_a_bad_row_still_fails_and_a_good_one_is_found(
    job, monkeypatch, capsys
):
    monkeypatch.setattr(preflight, "ROWS_PARSED", 1)
    bad = [hf_row(f"{clip}.mp4", "?", hint="Be brief.") for clip in (0, 1, 3)]
    write_rows(job["data_path"], [*bad[:2], hf_row("2.mp4", "?"), bad[2], hf_row("absent.mp4", "?")])
    summary = avlm.run(**job)
    assert "at least 3 rows will fail" in capsys.readouterr().err
    assert (summary.answered, summary.failed) == (1, 4)


def test_text_only_asks_every_row_without_its_clip_and_says_so(job):
    write_rows(job["data_path"], [ALONE, hf_row("0.mp4", "Who?")])
    alone, blind = read_rows((summary := avlm.run(**job, text_only=True)).predictions)
    assert blind["conversations"] == alone["conversations"] == ALONE["messages"]
    assert (blind["prompt_tokens"], blind["frame_indices"]) == (alone["prompt_tokens"], [])
    (warning,) = RunInfo.read(summary.predictions.parent).warnings
    assert (warning.affects_scores, "without its clip" in warning.message) == (True, True)


def test_warnings_are_stored_and_those_that_are_mended_go(job, tmp_path):
    rows = [hf_row("0.mp4", "?"), hf_row("late.mp4", "?"), ALONE, ALONE | {"video_file": "0.mp4"}, ALONE]
    write_rows(job["data_path"], rows)

    def stored(**settings):
        info = RunInfo.read(avlm.run(**job, **settings, max_inference_samples=4).predictions.parent)
        assert (info.rows, info.rows_in_file) == (4, 5)
        return [(warning.message.split(";")[0], warning.affects_scores) for warning in info.warnings]

    alone = ("rows that name no clip are asked as text alone, and the run has 1", True)
    unused = ("is_fsdp True (from argument) has no effect: it describes Megatron checkpoints", False)
    assert stored(is_fsdp=True) == [unused, alone, ("2 rows will fail", False)]
    shutil.copy(tmp_path / "0.mp4", tmp_path / "late.mp4")
    assert stored(resume=True) == [alone, ("1 row will fail", False)]


def test_both_files_are_valid_json_and_spell_the_type_as_scorers_do(job):
    metadata = {"speed": float("nan"), "gap": [float("-inf")], "note": "NaN"}
    write_rows(job["data_path"], [hf_row("0.mp4", "?", metadata=metadata, evaluation_type="MCQ ")])
    lines = avlm.run(**job).predictions
    (record,) = json.loads(lines.with_suffix(".json").read_text(), parse_constant=pytest.fail)
    assert json.loads(lines.read_text(), parse_constant=pytest.fail) == record
    assert (record["metadata"], record["evaluation_type"]) == ({"speed": None, "gap": [None], "note": "NaN"}, "mcq")


@pytest.mark.parametrize("reasoning", [False, True])
def test_thinking_is_told_from_the_rendered_prompt(job, tmp_path, native, reasoning):
    template = (job := job | {"model_path": shutil.copytree(native, tmp_path / "model")})["model_path"]
    template /= "chat_template.jinja"
    switch = "'/think' in messages[-1].content or (enable_thinking and '/no_think' not in messages[-1].content)"
    template.write_text(template.read_text().replace("if enable_thinking", f"if {switch}"))
    write_rows(job["data_path"], [hf_row("1.mp4", "Who? /think"), hf_row("1.mp4", "Who? /no_think")])
    thought, answer = read_rows(avlm.run(**job, reasoning=reasoning).predictions)
    assert (thought["finish_reason"], answer["finish_reason"]) == ("length", "length")
    assert (thought["prediction"], answer["prediction"]) == ("", answer["reasoning_trace"])
    assert "" not in (thought["reasoning_trace"], answer["reasoning_trace"])


def test_stop_strings_end_an_answer_on_either_engine(job, tmp_path, native):
    job |= {"model_path": shutil.copytree(native, tmp_path / "model"), "max_new_tokens": 24, "max_inference_samples": 1}
    (whole,) = (record["reasoning_trace"] for record in read_rows(avlm.run(**job).predictions))
    pairs = (whole[start : start + 2] for start in range(2, len(whole) - 4))
    stop = next(pair for pair in pairs if pair.isascii() and pair.isprintable() and " " not in pair)
    edit_json(job["model_path"] / "generation_config.json", lambda config: config.update(stop_strings=["zzz", stop]))
    for engine in ("fast", "plain"):
        (record,) = read_rows(avlm.run(**job, engine=engine).predictions)
        assert (record["reasoning_trace"], record["finish_reason"]) == (whole[: whole.index(stop) + 2], "stop")


def test_a_question_before_its_clip_is_the_same_question_with_sound_and_without(job):
    row = hf_row("0.mp4", "Who?")
    row["conversation"][0]["content"].reverse()
    write_rows(job["data_path"], [row])
    for include_audio, media in ((True, "<video>\n<so_embedding>\n"), (False, "<video>")):
        (read,) = Predictions.read(avlm.run(**job, include_audio=include_audio).predictions.parent).rows
        assert (read.record["conversations"][0]["content"], read.question) == (f"Who?{media}", "Who?")


def move_folder(folder, destination):
    folder.rename(destination)


def move_contents(folder, destination):
    destination.mkdir()
    for entry in list(folder.iterdir()):
        entry.rename(destination / entry.name)


@pytest.mark.parametrize("move, seconds", [(move_folder, 0), (move_folder, 999), (move_contents, 999)])
def test_a_run_whose_folder_is_taken_stops_and_leaves_the_other_runs_files(job, tmp_path, monkeypatch, move, seconds):
    """It notices while it answers or, if it looks too seldom, before it merges."""
    folder, moved, append, theirs = tmp_path / "out/infer", tmp_path / "out/moved", Journal.append, {}

    def results():
        return {path: path.read_bytes() for path in folder.rglob("*.json*") if path.parent.name != "status"}

    def append_then_lose_the_folder(journal, record):
        append(journal, record)
        if len(read_rows(folder / "rank_results/rank_0.jsonl")) == 2:
            monkeypatch.setattr(Journal, "append", append)
            move(folder, moved)
            avlm.run(**job | {"max_new_tokens": 1})
            theirs.update(results())

    monkeypatch.setattr(job_leader, "LOOK_SECONDS", seconds)
    monkeypatch.setattr(Journal, "append", append_then_lose_the_folder)
    with pytest.raises(avlm.StoppedError, match=f"moved to {moved}" if move is move_folder else "no longer in"):
        avlm.run(**job)
    assert results() == theirs
    assert len(read_rows(moved / "rank_results/rank_0.jsonl")) == (12 if seconds else 2)
    records = read_rows(avlm.run(**job, inference_name="moved", resume=True).predictions)
    assert max(record["generated_tokens"] for record in records) == 6


def test_a_full_temporary_folder_is_named(job, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "w+b"))  # noqa: PTH123, SIM115
    with pytest.raises(avlm.StoppedError, match=rf"Errno {errno.ENOSPC}.*{tempfile.gettempdir()} \(TMPDIR\)"):
        avlm.run(**job)
