"""Multiple-choice rows whose ground truth can't tell right from wrong."""

import math

import pytest

from avlm.errors import RefusedError, RunError
from avlm.evals.choices.grading import Grader
from avlm.evals.choices.score import score_folder
from avlm.evals.choices.truth import MISSING, NO_OPTION, NO_SUCH_OPTION, SEVERAL_OPTIONS, TWO_MINDS
from avlm.evals.predictions import Predictions
from avlm.evals.report.page import write_report
from tests.evals.folders import failed_record, read_json, record, write_run

TWO = "Which end?\n(A) Near\n(B) Far"
TRICKY = "Which?\n(A) L,R\n(B) None\n(C) Both (A) and (B)\n(D) B"


def grades(folder, rows, strict=False):
    return Grader(strict).grade_all(Predictions.read(write_run(folder, rows)))


@pytest.mark.parametrize(
    ("truths", "problem"),
    [
        (["", " ", None, "nan", math.nan, "NaN", "N/A", "None"], MISSING),
        (["(A) and (B)", "(A) or (B)", "A, B", "['A', 'B']", "(A)(B)", "(A) Near and (B) Far"], SEVERAL_OPTIONS),
        (["(A) Near\n(B) Far", "(a) and (b)", "(A) the near end, (B) the far end"], SEVERAL_OPTIONS),
        (["(E)", "(E) Net", "E", "E. Net"], NO_SUCH_OPTION),
        (["(A) Far"], TWO_MINDS),
        (["see notes"], NO_OPTION),
    ],
)
def test_such_a_row_is_unscored_with_its_cause_even_if_inference_failed(tmp_path, truths, problem):
    rows = [record(0, "(A) Near", truth, TWO) for truth in truths]
    rows += [failed_record(0, truth=truth, question=TWO) for truth in truths]
    assert [(grade.outcome, grade.truth.problem) for grade in grades(tmp_path, rows)] == [("unscored", problem)] * len(
        rows
    )


def test_a_truth_that_only_looks_like_one_of_those_is_scored(tmp_path):
    truths = {
        "(A) L, R": "A", "None": "B", "(C) Both (A) and (B)": "C", "(c) both (a) and (b).": "C", "(D) B": "D",
        "(B) None. (A) would need two shots": "B", "**(B)**": "B", "b": "B", "B. None": "B",
    }  # fmt: skip
    found = grades(tmp_path, [record(0, "(A)", truth, TRICKY) for truth in truths])
    assert {grade.row.truth: grade.truth.letter for grade in found} == truths


def test_a_question_that_lists_no_options_is_scored_by_letter_or_by_the_truths_words(tmp_path):
    texts = [("(E)", "(E) Net"), ("yes.", "Yes"), ("No", "Yes"), ("nan", "nan")]
    found = grades(tmp_path, [record(0, answer, truth, "Is it in?") for answer, truth in texts])
    assert [grade.outcome for grade in found] == ["right", "right", "unread", "unscored"]


def test_the_strict_rule_takes_the_first_letter_and_counts_every_failed_row(tmp_path):
    rows = [record(0, "(A)", truth, TWO) for truth in ("(A) and (B)", "(E)", "")] + [failed_record(0, truth="")]
    assert [grade.outcome for grade in grades(tmp_path, rows, strict=True)] == ["right", "wrong", "unscored", "failed"]


def test_rows_without_a_truth_give_no_accuracy(tmp_path, capsys):
    ours, theirs = (write_run(tmp_path / name, [record(0, truth=""), failed_record(2, truth="")]) for name in "ab")
    with pytest.raises(RunError, match="none has a ground_truth"):
        score_folder(ours)
    results = read_json(ours / "mcq/mcq_results.json")
    assert (results["pct_correct"], results["macro_pct_correct"], results["num_unscored"]) == (None, None, 2)
    assert "%" not in capsys.readouterr().out.replace("95% interval", "")
    with pytest.raises(RefusedError, match="no accuracy to compare"):
        score_folder(ours, baseline=theirs)
    page = write_report([ours, theirs], max_clips=0).read_text()
    assert "no accuracy: no usable ground truth" in page
    assert "Not scored: the row has no ground_truth" in page
    assert "0.0%" not in page


def test_a_class_without_truths_has_no_accuracy_and_lowers_no_other(tmp_path):
    rows = [record(0), record(2), record(4, truth="", **{"class": "blind"})]
    ours, theirs = (write_run(tmp_path / name, rows) for name in "ab")
    score_folder(ours, baseline=theirs)
    results = read_json(ours / "mcq/mcq_results.json")
    assert {name: tally["pct_correct"] for name, tally in results["per_class"].items()} == {"blind": None, "winner": 1}
    assert (results["pct_correct"], results["macro_pct_correct"], results["baseline"]["mean"]) == (1, 1, 1)
    assert list(results["baseline"]["per_class"]) == ["winner"]
    assert "blind" not in write_report([ours, theirs], max_clips=0).read_text()
