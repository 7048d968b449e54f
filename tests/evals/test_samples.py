"""Scores of samples, options' probabilities and thoughts, against figures worked out by hand."""

import csv
import json
from itertools import permutations

import numpy as np
import pytest
from playwright.sync_api import expect

from avlm.cli.merge import merge
from avlm.errors import RefusedError
from avlm.evals.choices.score import score_by_both_rules
from avlm.evals.compare import compare_folders
from avlm.evals.comparison.gather import gather
from avlm.evals.report import rows as report_rows
from avlm.evals.report.confidence import accuracy_by_share, make_sections
from tests.evals.folders import (
    failed_record,
    open_record,
    read_json,
    read_json_lines,
    record,
    skilled,
    write_run,
    write_sweep,
)
from tests.evals.test_answer_sheet import journalled, read_csv
from tests.evals.test_report import CUT_OFF, MARKUP, expect_rows
from tests.evals.test_score import scores

NO_PROBS = {"choice_probs": None, "choice_mass": None}


def probs(*shares, mass=0.9):
    return {"choice_probs": dict(zip("ABCD", shares, strict=False)), "choice_mass": mass}


def thought(tokens, shut=False):
    return {"thinking_tokens": tokens, "thought_shut": shut}


def sampled(row, *replies):
    """Each reply is a text, or a sample's fields."""
    replies = [{"prediction": reply} if isinstance(reply, str) else reply for reply in replies]
    samples = [{"prediction": "A", "finish_reason": "stop"} | reply for reply in replies]
    return row | samples[0] | {"samples": samples}


# The truth is A throughout.
VOTERS = [
    sampled(record(0), "B", "(A) the server", "I think it is the server.", "C"),
    sampled(record(1), "B", "A", "A", "B"),
    sampled(record(2), "unsure", "A", "C", "unsure"),
    sampled(record(3), "unsure", "A or B", {"prediction": "It could be A", "finish_reason": "length"}, "<think>A"),
    failed_record(4),
    sampled(record(5, truth=""), "A", "A", "A", "A"),
]
BELIEVERS = [
    record(0, "unsure", **probs(0.9, 0.1)),
    record(1, **probs(0, 1)),
    record(2, **probs(0.7, 0.2, 0.1, mass=0.2)),
    record(3, truth="(B) the receiver", **probs(0.5, 0.5, mass=0.6)),
    record(4, **NO_PROBS),
    failed_record(5),
    record(6, truth="", **probs(0, 1)),
]


def test_samples_give_a_mean_and_a_vote_whose_ties_go_to_the_earliest(tmp_path, capsys):
    results = scores(write_run(tmp_path, VOTERS))
    tally = results["samples"]
    assert (results["pct_correct"], tally["mean_pct_correct"], tally["vote_pct_correct"]) == (0, 5 / 20, 2 / 5)
    assert (tally["per_row"], tally["num_without_vote"]) == (4, 2)
    votes = [(line.get("vote"), line.get("vote_share")) for line in read_json_lines(tmp_path / "mcq/mcq_rows.jsonl")]
    assert votes == [("A", 0.5), ("B", 0.5), ("A", 0.25), (None, 0), (None, None), ("A", 1)]
    assert "majority's vote 40.0%" in " ".join(capsys.readouterr().out.split())

    score_by_both_rules(tmp_path)
    strict = read_json(tmp_path / "mcq/mcq_results.json")
    assert (strict["samples"]["mean_pct_correct"], strict["careful"]["samples"]) == (1 / 20, tally)


def test_a_row_without_options_votes_by_its_words(tmp_path):
    row = record(0, truth="Deuce", question="What is the score?")
    rows = [sampled(row, "deuce", "Love all", "love all."), sampled(row, "Love all", "deuce", "Deuce.")]
    assert scores(write_run(tmp_path, rows))["samples"]["vote_pct_correct"] == 1 / 2


def test_samples_that_repeat_the_first_give_its_interval_and_a_plain_run_gets_no_new_key(tmp_path):
    plain = skilled({0, 1, 2, 3, 8, 11, 20, 21, 30})
    before = scores(write_run(tmp_path / "plain", plain))
    after = scores(write_run(tmp_path / "more", [sampled(row, *[row["prediction"]] * 5) for row in plain]))
    assert after["samples"]["mean_ci95"] == pytest.approx(before["ci95"])
    assert after["samples"]["vote_ci95"] == before["ci95"]
    assert after.keys() - before.keys() == {"samples"}
    assert before.keys().isdisjoint({"confidence", "thinking"})


def test_the_likeliest_letter_and_its_calibration(tmp_path, capsys):
    tally = scores(write_run(tmp_path, BELIEVERS))["confidence"]
    assert (tally["pct_correct"], tally["num_with_probs"], tally["num_without_probs"]) == (2 / 6, 4, 2)
    assert [list(part.values()) for part in tally["bins"]] == [
        [0.5, 0.6, 1, 0.5, 0],
        [0.7, 0.8, 1, 0.7, 1],
        [0.9, 1, 2, 0.95, 0.5],
    ]
    assert tally["calibration_error"] == pytest.approx((0.5 + 0.3 + 2 * 0.45) / 4)
    assert tally["brier"] == pytest.approx((0.02 + 2 + 0.14 + 0.5) / 4)
    assert tally["median_choice_mass"] == 0.75
    printed = capsys.readouterr()
    assert "calibration error 0.425 (10 bins), Brier score 0.665" in printed.out
    assert "not in the calibration: q4, q5" in printed.err
    assert "choice_mass is under 0.5 in 1 of 4 rows" in printed.err


def test_a_run_whose_probabilities_are_all_null_scores_nothing_by_them(tmp_path):
    tally = scores(write_run(tmp_path, [record(0, **NO_PROBS)]))["confidence"]
    assert (tally["pct_correct"], tally["brier"], tally["bins"]) == (0, None, [])
    assert "0.0% right of 100.0% answered<" in compare_folders([tmp_path], max_clips=0).read_text()


def test_thinking_samples_share_their_probabilities_and_every_thought_counts(tmp_path, capsys):
    cut = {"prediction": "", "finish_reason": "length"} | NO_PROBS | thought(90)
    rows = [
        sampled(record(0), probs(0.4, 0.6) | thought(10), probs(1, 0) | thought(50, True), cut),
        sampled(open_record(1, ""), thought(20), thought(30), "No thought."),
    ]
    results = scores(write_run(tmp_path, rows))
    line = read_json_lines(tmp_path / "mcq/mcq_rows.jsonl")[0]
    assert (line["likeliest"], line["probability"], results["warnings"]) == ("A", 0.7, [])
    assert list(results["thinking"].values()) == [5, 1, 40, 30, 90]
    assert "tokens in 5 thoughts: mean 40, median 30, most 90; the budget shut 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (probs(0.5, 0.2), "line 2: choice_probs sum to 0.7, not 1"),
        (probs(1.5, -0.5), "line 2: choice_probs.A: Input should be less"),
        (probs(float("nan"), 1), "line 2: choice_probs.A: Input should be a finite number"),
        (probs("1"), "line 2: choice_probs.A: Input should be a valid number"),
        (probs(1) | {"choice_probs": {"a": 1}}, "line 2: choice_probs.a: String should match"),
        (probs(1, mass=None), "line 2: only one of choice_probs and choice_mass"),
        ({"thinking_tokens": 3}, "line 2: only one of thinking_tokens and thought_shut"),
        ({"samples": ["A"]}, "line 2: samples.0: Input should be a valid dictionary;"),
        (sampled({}, "A", thought(-1)), "line 2: samples.1.thinking_tokens: "),
        (sampled({}, "A", "B"), r"number of samples \(q0 has 1, q1 has 2\)"),
    ],
)
def test_malformed_values_are_refused(tmp_path, fields, cause):
    (tmp_path / "predictions.jsonl").write_text(f"{json.dumps(record(0))}\n{json.dumps(record(1) | fields)}\n")
    with pytest.raises(RefusedError, match=cause):
        scores(tmp_path)


def test_the_sheet_has_the_vote_and_the_likeliest_letter(tmp_path):
    sure = sampled(record(1), *(probs(0.25, 0.75) | {"prediction": letter} for letter in "ACCB"))
    merge(journalled(tmp_path, [failed_record(0), sure]), csv=True)
    assert [line[-8:-3] for line in read_csv(tmp_path / "predictions.csv")] == [
        ["correct", "vote", "vote_share", "likeliest", "probability"],
        ["0", "", "", "", ""],
        ["1", "C", "0.5", "B", "0.75"],
    ]


def test_a_sweep_over_samples_can_be_compared(tmp_path, capsys):
    one = [record(0, "B", **probs(0.8, 0.2), **thought(7, True)), record(2, **probs(0.6, 0.4), **thought(2))]
    three = [sampled(record(0), "B", "A", "A"), sampled(record(2), "A", "A", "C")]
    compare_folders([write_sweep(tmp_path, [({"samples": "1"}, one), ({"samples": "3"}, three)])], max_clips=0)
    lines = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    expected = {
        "accuracy": ["0.5", "0.5"], "mean_accuracy": ["0.5", "0.666667"], "vote_accuracy": ["0.5", "1.0"],
        "likeliest_accuracy": ["1.0", ""], "calibration_error": ["0.3", ""], "brier": ["0.2", ""],
        "mean_thinking_tokens": ["4.5", ""], "thoughts_shut": ["1", ""],
    }  # fmt: skip
    assert {column: [line[column] for line in lines] for column in expected} == expected
    assert "samples=3 66.7% (" in " ".join(capsys.readouterr().out.split())


def test_rows_of_equal_confidence_count_as_the_mean_over_their_orders():
    sure, right = np.array([0.6, 0.9, 0.6, 0.9, 0.6]), np.array([True, False, False, True, True])
    orders = [list(order) for order in permutations(range(5)) if all(np.diff(sure[list(order)]) <= 0)]
    expected = np.mean([right[order].cumsum() / np.arange(1, 6) for order in orders], axis=0)
    shares, accuracies, least = zip(*accuracy_by_share(sure, right), strict=True)
    assert (shares, least) == ((0.2, 0.4, 0.6, 0.8, 1), (0.9, 0.9, 0.6, 0.6, 0.6))
    assert accuracies == pytest.approx(expected)


def test_the_curve_ends_with_the_rows_that_have_no_probabilities(tmp_path):
    [section] = make_sections(gather([write_run(tmp_path, BELIEVERS)]))
    [[line]] = section.plots
    assert [point.accuracy for point in line.points] == pytest.approx([0, 1 / 2, 2 / 3, 2 / 4, 2 / 5, 2 / 6])
    assert [mistake.row.id for mistake in line.worst] == ["q1"]


@pytest.mark.parametrize(("room", "length"), [(600, 300), (599, 201), (79, 1)])
def test_samples_are_cut_to_fit_the_page_and_the_reply_is_not(tmp_path, monkeypatch, room, length):
    monkeypatch.setattr(report_rows, "MAX_SAMPLE_CHARACTERS", room)
    write_run(tmp_path, [sampled(open_record(0, ""), "x" * 300, "y" * 300)])
    data = report_rows.AnswerTable(gather([tmp_path])).as_json({})
    assert {len(text) for _, text, _ in data["extras"][0]["samples"]} == {length}
    assert data["answers"][0][3] == "x" * 300


def test_the_page_leads_from_the_confidently_wrong_to_their_cards(tmp_path, page):
    def row(number, on_b):
        replies = (probs(1 - on_b, on_b) | {"prediction": text} for text in ("A", "B", MARKUP, "B"))
        return sampled(record(number), *replies)

    ours = write_run(tmp_path / "ours", [row(number, 0.82 + number / 100) for number in range(18) if number != 8])
    theirs = write_run(tmp_path / "theirs", [row(number, 0.2) for number in sorted(range(18), key=str) if number != 8])
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(compare_folders([theirs, ours], max_clips=0).as_uri())
    expect(page.locator(".coverage polyline")).to_have_count(2)
    expect(page.locator(".mistakes summary")).to_contain_text(["theirs: 0 wrong", "ours: 9 wrong"])
    page.locator(".mistakes summary").last.click()
    expect(page.locator(".mistakes li").first).to_contain_text("q17 B at 0.990, truly A")
    page.get_by_role("link", name="q16").click()
    expect_rows(page, 16)
    expect(page.locator(".options").first.locator("> *")).to_have_text(["A 0.020", "B 0.980", "choice_mass 0.900"])
    page.get_by_text("4 samples, which vote for B").first.click()
    lines = ["1 \u00d7 read as A: A", "2 \u00d7 read as B: B", f"1 \u00d7 {MARKUP}"]
    expect(page.locator(".samples").first.locator("p")).to_have_text(lines)
    assert (page.evaluate(CUT_OFF), page.evaluate("document.documentElement.scrollWidth")) == ([], 390)

    page.get_by_role("link", name="See all 9").click()
    expect_rows(page, *range(17, 8, -1))
