"""avlm score"""

import io
import re
import sys

import pytest

from avlm.errors import RefusedError, RunError
from avlm.evals.choices.score import score_folder
from avlm.runs.journal import Journal, JournalIndex
from avlm.runs.merge import publish_predictions
from tests.evals.folders import (
    QUESTION,
    failed_record,
    old_record,
    open_record,
    read_json,
    read_json_lines,
    record,
    start,
    write_run,
)
from tests.launch.site import finish

COUNTS = ("total_mcq_questions", "num_infer_failed", "num_parse_failed", "num_correct", "num_incorrect")
MIXED = [
    record(0),
    record(1, "A."),
    record(2, "(B) the receiver", super_category="Facts"),
    record(3, "A or C", super_category="Facts"),
    record(4, "<think>maybe A</think>C", "(C) nobody"),
    record(5, "<think>it is A"),
    record(6, "", finish_reason="length"),
    failed_record(7),
    record(8, "unsure", "see notes"),
    record(9, "(A) y", "(A) y", "Sound?\n(A) y\n(B) n", **{"class": None}),
    open_record(10, "A lob."),
]


def scores(folder, **options):
    score_folder(folder, **options)
    return read_json(folder / "mcq/mcq_results.json")


def test_every_row_is_counted_once_and_by_its_cause(tmp_path, capsys):
    results = scores(write_run(tmp_path, MIXED))
    assert [results[key] for key in (*COUNTS, "num_cut_off", "num_truth_unread")] == [9, 1, 3, 4, 1, 2, 1]
    assert (results["rule"], results["pct_correct"]) == ("careful", 4 / 9)
    assert results["macro_pct_correct"] == pytest.approx((3 / 8 + 1) / 2)
    assert results["chance"] == pytest.approx((8 / 4 + 1 / 2) / 9)
    assert {name: tally["num_correct"] for name, tally in results["per_class"].items()} == {"null": 1, "winner": 3}
    assert results["per_super_category"]["Facts"]["total_mcq_questions"] == 2
    printed = capsys.readouterr()
    assert "44.4%" in printed.out
    assert "fine_category" not in printed.out
    assert "are left out, because the ground_truth names no option: q8" in printed.err


def test_the_letter_that_was_read_is_saved_for_each_row(tmp_path):
    score_folder(write_run(tmp_path, MIXED))
    rows = read_json_lines(tmp_path / "mcq/mcq_rows.jsonl")
    assert [row["choice"] for row in rows] == ["A", "A", "B", None, "C", None, None, None, None, "A"]
    assert rows[2] == {
        "index": 2, "id": "q2", "class": "winner", "truth": "A", "choice": "B", "outcome": "wrong", "cause": None,
    }  # fmt: skip
    assert [(row["outcome"], row["cause"]) for row in rows[7:9]] == [
        ("failed", "gone"),
        ("unscored", "the ground_truth names no option"),
    ]


def test_the_strict_rule_reads_less_and_drops_rows_without_a_truth(tmp_path):
    results = scores(write_run(tmp_path, MIXED), strict=True)
    assert [results[key] for key in (*COUNTS, "rule")] == [9, 1, 5, 2, 1, "strict"]


def test_an_earlier_tools_thought_that_never_ended_is_no_answer(tmp_path, capsys):
    ended = [old_record(number, reasoning_trace="Hm.</think>(A) the server") for number in range(2)]
    results = scores(write_run(tmp_path, [*ended, old_record(2, "So far the answer is A. Next I")]))
    assert (results["num_correct"], results["num_cut_off"]) == (2, 1)
    assert "</think>" not in capsys.readouterr().err
    scores(write_run(tmp_path, [ended[0], old_record(1), old_record(2)]))
    assert "If the run had reasoning on, the other 2 were cut off" in capsys.readouterr().err


def test_a_baseline_is_paired_by_question_whatever_its_order_and_origin(tmp_path, capsys):
    ours = [record(number, **{"class": "ab"[number % 2]}) for number in range(60)]
    theirs = [old_record(number, "BA"[number % 2], index=0) for number in reversed(range(2, 63))]
    theirs[-1]["ground_truth"] = "(B) the receiver"  # an edited row is another row
    difference = scores(write_run(tmp_path / "ours", ours), baseline=write_run(tmp_path / "theirs", theirs))["baseline"]

    keys = ("same_rows", "num_paired", "num_only_here", "num_only_in_baseline", "num_better", "num_worse")
    assert [difference[key] for key in keys] == [False, 57, 3, 4, 28, 0]
    assert 0 < difference["ci95"][0] < difference["difference"] == 28 / 57
    assert [part["difference"] for part in difference["per_class"].values()] == [1, 0]
    printed = capsys.readouterr()
    assert "different rows: 3 only in" in printed.err
    assert "within noise" in printed.out
    with pytest.raises(RefusedError, match="on different rows"):
        score_folder(tmp_path / "ours", baseline=write_run(tmp_path / "other", [record(99)]))


def test_rows_with_one_id_are_told_apart_by_their_clips_folders(tmp_path):
    ours = [record(0, "AB"[match % 2], **{"video-sound": f"m{match}/1.mp4"}) for match in range(6)]
    theirs = [
        old_record(0, "AB"[match % 2], question=f"{QUESTION}\n<video>", **{"video-sound": f"/old/m{match}/1.mp4"})
        for match in reversed(range(6))
    ]
    difference = scores(write_run(tmp_path / "ours", ours), baseline=write_run(tmp_path / "theirs", theirs))["baseline"]
    assert [difference[key] for key in ("num_paired", "num_better", "num_worse")] == [6, 0, 0]


def test_partial_predictions_are_said_to_be_and_get_another_file(tmp_path, capsys):
    score_folder(write_run(tmp_path, MIXED, "predictions.partial.jsonl", rows=50))
    assert "partial: 11 of 50 rows" in capsys.readouterr().err
    assert {path.name for path in (tmp_path / "mcq").iterdir()} == {
        "mcq_results.partial.json",
        "mcq_rows.partial.jsonl",
    }


def test_scores_leave_when_a_resume_changes_the_predictions_and_only_then(tmp_path):
    def answer(*records):
        journal = Journal(tmp_path, 0)
        for made in records:
            journal.append(made)
        journal.close()
        publish_predictions(JournalIndex(tmp_path, 2), tmp_path)

    answer(record(0), failed_record(1))
    assert scores(tmp_path)["pct_correct"] == 0.5
    (tmp_path / "llm_judge").mkdir()
    for name in ("report.html", "llm_judge/llm_judge_results.json", "llm_judge/verdicts.jsonl"):
        (tmp_path / name).touch()
    answer()
    assert not (tmp_path / "previous").exists()

    answer(record(1))
    moved = {path.name for path in tmp_path.glob("previous/*/**/*.*")}
    assert moved == {"mcq_results.json", "mcq_rows.jsonl", "llm_judge_results.json", "report.html"}
    assert not (tmp_path / "mcq/mcq_results.json").exists()


def test_a_status_that_is_nearly_success_fails_its_row_aloud(tmp_path, capsys):
    assert scores(write_run(tmp_path, [record(0, inference_status="Success")]))["num_infer_failed"] == 1
    assert "their inference_status is 'Success', not success" in capsys.readouterr().err


def test_nothing_to_score_is_an_error_unless_the_rows_are_for_the_judge(tmp_path, capsys):
    assert scores(write_run(tmp_path / "open", [open_record(0, "A lob.")]))["pct_correct"] == 0
    with pytest.raises(RunError, match="no multiple-choice row"):
        score_folder(write_run(tmp_path, [record(0, evaluation_type="quiz")]))
    assert "their evaluation_type is 'quiz'" in capsys.readouterr().err
    assert read_json(tmp_path / "mcq/mcq_results.json")["total_mcq_questions"] == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("other.txt", "", "has no predictions.jsonl"),
        ("run_info.json", "", "avlm merge"),
        ("predictions.jsonl", "\n", "holds no rows"),
        ("predictions.jsonl", '{"id": 1}\n{"id', "line 2"),
        ("predictions.jsonl", '{"conversation": []}', "no row has ground_truth"),
    ],
)
def test_a_folder_without_predictions_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(RefusedError, match=message):
        score_folder(tmp_path)


def test_a_class_is_printed_where_the_output_is_ascii(tmp_path, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", output)
    score_folder(write_run(tmp_path, [record(0, **{"class": "José"})]))
    assert b"  Jos? " in output.buffer.getvalue()


@pytest.mark.parametrize("columns, is_above", [(60, True), (100, True), (200, False)])
def test_in_a_narrow_terminal_a_long_name_goes_above_its_figures_and_nothing_is_cut(tmp_path, columns, is_above):
    name = "Serve_placement_and_return_depth_in_the_second_set"
    write_run(tmp_path, [record(index, **{"class": name}) for index in range(2)])
    printed = finish(start("score", tmp_path, COLUMNS=str(columns), FORCE_COLOR="1", PYTHONIOENCODING="ascii")).stdout
    (line,) = (line for line in printed.splitlines() if name in line)
    assert (line.strip() == name) == is_above
    assert printed.count("95% interval") == 1
    assert "?" not in printed


def test_a_line_break_in_a_class_costs_no_other_class_its_line(tmp_path, capsys):
    score_folder(write_run(tmp_path, [record(0, **{"class": "a\nb\nc"}), record(1, **{"class": "last"})]))
    assert re.search(r"(?m)^  last +1 ", capsys.readouterr().out)


def test_the_command_imports_no_torch_and_prints_text_as_text(tmp_path):
    write_run(tmp_path, [record(0, **{"class": "[red]é\x1b[2J"})])
    done = finish(start("score", tmp_path, "--baseline", tmp_path, PYTHONPROFILEIMPORTTIME="1"))
    assert "[red]é\N{REPLACEMENT CHARACTER}[2J" in done.stdout
    assert " numpy\n" in done.stderr
    assert " torch\n" not in done.stderr
