"""What score, judge and report must all do: say what their figures are of, and keep what they made."""

import errno
import html
import math
import os
import subprocess
import sys

import pytest

from avlm.console import RunWarning
from avlm.errors import RunError
from avlm.evals.choices.score import score_folder
from avlm.evals.predictions import Predictions
from avlm.evals.report.page import write_report
from avlm.processes import child_environment
from tests.evals.folders import open_record, read_json, read_json_lines, record, write_run
from tests.evals.test_judge import SUMMARY, judge

ROWS = [record(0), open_record(1, "7")]
RESULTS = "mcq/mcq_results.json"


@pytest.fixture(params=["score", "judge", "report"])
def command(request, server):
    """Runs the command on a folder."""
    return {
        "score": score_folder,
        "judge": lambda folder: judge(folder, server),
        "report": lambda folder: write_report([folder], max_clips=0),
    }[request.param]


def test_stored_warnings_are_shown_if_they_bear_on_scores(tmp_path, command, capsys):
    warnings = [RunWarning("[red]video_fps differs", affects_scores=True), RunWarning("the disk is slow")]
    command(write_run(tmp_path, ROWS, info={"warnings": warnings}))
    said = capsys.readouterr().err
    assert "the run warned: [red]video_fps differs" in said
    assert "the disk is slow" not in said


def test_another_runs_warnings_and_sample_are_shown_too(tmp_path, capsys):
    info = {"warnings": [RunWarning("<b>fps</b> differs", affects_scores=True)], "rows_in_file": 9}
    ours, theirs = write_run(tmp_path / "ours", ROWS), write_run(tmp_path / "theirs", ROWS, info=info)
    score_folder(ours, baseline=theirs)
    printed = capsys.readouterr()
    assert "in the baseline, the run warned: <b>fps</b> differs" in printed.err
    assert "in the baseline, the run warned: <b>fps</b> differs" in read_json(ours / RESULTS)["warnings"]
    assert "\nsample " in printed.out.partition("against the baseline")[2]
    page = write_report([ours, theirs], max_clips=0).read_text()
    assert html.escape("theirs: the run warned: <b>fps</b> differs") in page
    assert 'class="category">sample</th>' in page
    assert page.count("<mark>sample</mark>") == 1


def test_a_sample_is_never_called_all(tmp_path, command, capsys):
    command(write_run(tmp_path, ROWS, info={"rows_in_file": 50}, max_inference_samples_seed=3))
    printed = capsys.readouterr()
    assert "a sample (max_inference_samples): 2 of the file's 50 rows, drawn with seed 3" in printed.err
    assert "\nall " not in printed.out


@pytest.mark.parametrize(
    ("rows_in_file", "limit", "is_sample"),
    [(3, 2, True), (2, 2, False), (None, 2, True), (None, 3, False), (None, 0, False), (None, None, False)],
)
def test_which_runs_are_samples(tmp_path, rows_in_file, limit, is_sample):
    write_run(tmp_path, ROWS, info={"rows_in_file": rows_in_file}, max_inference_samples=limit)
    assert Predictions.read(tmp_path).provenance()["sample"] is is_sample


def test_types_are_read_as_typed_and_the_rest_are_named(tmp_path, server, command, capsys):
    kinds = ["MCQ ", "Open-Ended", "caption", None]
    command(write_run(tmp_path, [record(number, "7", evaluation_type=kind) for number, kind in enumerate(kinds)]))
    said = capsys.readouterr().err
    assert "2 of 4 rows are in no score, as their evaluation_type is 'caption', missing" in said
    assert "open_ended: q2, q3" in said


def test_bare_nan_is_read_and_never_written(tmp_path, server):
    odd = {"id": math.nan, "class": math.nan, "metadata": {"speed": [math.inf, math.nan]}}
    write_run(tmp_path, [record(0, **odd), open_record(1, "7", **odd), open_record(2, "2", truth="N/A")])
    assert "NaN" in (tmp_path / "predictions.jsonl").read_text()
    score_folder(tmp_path)
    assert list(read_json(tmp_path / RESULTS)["per_class"]) == ["null"]
    assert read_json_lines(tmp_path / "mcq/mcq_rows.jsonl")[0]["id"] is None
    assert judge(tmp_path, server)["results"][0]["metadata"] == {"speed": [None, None]}
    assert server.candidates() == ["7"]


@pytest.mark.parametrize("number, status", [(errno.ENOSPC, 1), (errno.EROFS, 2), (errno.EIO, 1)])
def test_a_full_read_only_or_failing_disk_is_reported_with_the_path(tmp_path, command, monkeypatch, number, status):
    def fail(_):
        raise OSError(number, os.strerror(number))

    write_run(tmp_path, ROWS)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(RunError, match=rf"write to {tmp_path}/\S+: {os.strerror(number)}") as raised:
        command(tmp_path)
    assert raised.value.status == status


def test_scores_that_cannot_be_written_are_still_printed(tmp_path, capsys):
    (write_run(tmp_path, ROWS) / "mcq").touch()
    with pytest.raises(RunError, match="can't write"):
        score_folder(tmp_path)
    assert "100.0%" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "result"), [("score", RESULTS), ("judge", SUMMARY), ("report", "report.html")])
def test_results_are_written_though_nobody_reads_the_output(tmp_path, server, name, result):
    (tmp_path / "judge.yaml").write_text(f"base_url: {server.url}\nmodel: umpire\n")
    environment = child_environment(VLM_SCORER_CONFIG=str(tmp_path / "judge.yaml"), CLIENT_API_KEY="none")
    words = [sys.executable, "-m", "avlm", name, write_run(tmp_path, ROWS)]
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        status = subprocess.run(words, env=environment, stdout=pipe, stderr=pipe, timeout=120).returncode
    assert (status, (tmp_path / result).exists()) == (0, True)
