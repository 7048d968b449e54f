"""What became of each multiple-choice row."""

from enum import StrEnum
from typing import NamedTuple

from avlm.evals.comparison import Scored
from avlm.evals.mcq.choices import read_choice, read_strictly, same_words
from avlm.evals.mcq.options import read_options
from avlm.evals.predictions import MCQ, Prediction, Predictions


class Outcome(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    UNREAD = "unread"  # no choice could be read
    CUT_OFF = "cut off"  # the token limit came before a choice
    FAILED = "failed"
    SKIPPED = "skipped"  # the strict rule leaves out a row whose truth it can't read


class Grade(NamedTuple):
    row: Prediction
    outcome: Outcome
    truth: str | None
    choice: str | None
    options: int  # 0 if they weren't found


def grade_all(predictions: Predictions, strict: bool) -> list[Grade]:
    return [grade(row, strict) for row in predictions.of_kind(MCQ)]


def grade(row: Prediction, strict: bool) -> Grade:
    options = read_options(row.question)
    if strict:
        truth, choice = read_strictly(row.truth), read_strictly(str(row.record.get("prediction")))
    else:
        truth = read_strictly(row.truth) or read_choice(row.truth, options)
        choice = None if row.is_thinking else read_choice(row.answer, options, row.is_cut_off)
    if row.error:
        return Grade(row, Outcome.FAILED, truth, None, len(options))
    return Grade(row, _outcome(row, truth, choice, strict), truth, choice, len(options))


def _outcome(row: Prediction, truth: str | None, choice: str | None, strict: bool) -> Outcome:
    if truth is None and strict:
        return Outcome.SKIPPED
    if truth is None and row.truth and same_words(row.answer, row.truth):
        return Outcome.RIGHT
    if truth and choice:
        return Outcome.RIGHT if choice == truth else Outcome.WRONG
    return Outcome.CUT_OFF if row.is_cut_off and not choice else Outcome.UNREAD


def counted(grades: list[Grade]) -> list[Grade]:
    return [grade for grade in grades if grade.outcome != Outcome.SKIPPED]


def as_scores(grades: list[Grade]) -> list[Scored]:
    return [Scored(grade.row, grade.outcome == Outcome.RIGHT) for grade in counted(grades)]
