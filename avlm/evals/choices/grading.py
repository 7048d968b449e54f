"""What became of each multiple-choice row."""

from enum import StrEnum
from typing import NamedTuple

from avlm.data.options import read_options
from avlm.evals.choices.letters import read_choice, read_strictly, same_words
from avlm.evals.choices.truth import MISSING, NO_OPTION, Truth, read_truth
from avlm.evals.paired import Scored
from avlm.evals.predictions import Predictions
from avlm.evals.record import Prediction
from avlm.runs.records import MCQ


class Standing(StrEnum):
    """How a row counts."""

    RIGHT = "right"
    WRONG = "wrong"
    UNREAD = "unread"  # no choice could be read
    CUT_OFF = "cut off"  # the token limit came before a choice
    FAILED = "failed"
    UNSCORED = "unscored"  # the ground truth can't tell right from wrong, so the row is in no total


class Grade(NamedTuple):
    """A row's outcome, and what was read to get it."""

    row: Prediction
    outcome: Standing
    truth: Truth
    choice: str | None
    options: int  # 0 if they weren't found
    samples: tuple["Grade", ...] = ()  # if the record lists them


class _Readings(NamedTuple):
    """What has been read of one question and of the replies to it."""

    options: dict[str, str]
    truth: Truth
    choices: dict[tuple[str, bool], str | None]  # by reply, and whether it was cut off


class Grader:
    """Grades runs by one rule. Reading is slow and runs repeat each other, so no text is read twice."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._readings: dict[tuple[str, str], _Readings] = {}

    def grade_all(self, predictions: Predictions) -> list[Grade]:
        return [_grade_with_samples(row, self._readings_of(row), self.strict) for row in predictions.of_kind(MCQ)]

    def _readings_of(self, row: Prediction) -> _Readings:
        if (key := (row.question, row.truth)) not in self._readings:
            self._readings[key] = _read_question(row)
        return self._readings[key]


def grade_alone(row: Prediction) -> tuple[Grade, dict[str, str]]:
    """By the careful rule, with the row's options. Nothing is kept, so it suits a stream of any length."""
    readings = _read_question(row)
    return _grade_with_samples(row, readings, strict=False), readings.options


def _read_question(row: Prediction) -> _Readings:
    options = read_options(row.question)
    return _Readings(options, read_truth(row, options), {})


def _grade_with_samples(row: Prediction, readings: _Readings, strict: bool) -> Grade:
    grade = _grade_strictly if strict else _grade
    if row.error or not (samples := row.record.get("samples")):
        return grade(row, readings)
    return grade(row, readings)._replace(samples=tuple(grade(row.with_reply(one), readings) for one in samples))


def _grade(row: Prediction, readings: _Readings) -> Grade:
    options, truth, choices = readings
    choice = None
    if not row.error and not row.is_thinking:
        if (reply := (row.answer, row.is_cut_off)) not in choices:
            choices[reply] = read_choice(row.answer, options, row.is_cut_off, row.question)
        choice = choices[reply]
    if truth.problem:
        outcome = Standing.UNSCORED
    elif row.error:
        outcome = Standing.FAILED
    elif not truth.letter and same_words(row.answer, row.truth):
        outcome = Standing.RIGHT
    else:
        outcome = _outcome(row, truth.letter, choice)
    return Grade(row, outcome, truth, choice, len(options))


def _grade_strictly(row: Prediction, readings: _Readings) -> Grade:
    """The earlier tool's order: a failed row counts whatever its ground truth."""
    letter, options = read_strictly(row.truth), len(readings.options)
    if row.error:
        return Grade(row, Standing.FAILED, Truth(letter), None, options)
    choice = read_strictly(str(row.record.get("prediction")))
    if not letter:
        return Grade(row, Standing.UNSCORED, Truth(problem=NO_OPTION if row.truth else MISSING), choice, options)
    return Grade(row, _outcome(row, letter, choice), Truth(letter), choice, options)


def _outcome(row: Prediction, truth: str | None, choice: str | None) -> Standing:
    if truth and choice:
        return Standing.RIGHT if choice == truth else Standing.WRONG
    return Standing.CUT_OFF if row.is_cut_off and not choice else Standing.UNREAD


def counted(grades: list[Grade]) -> list[Grade]:
    return [grade for grade in grades if grade.outcome != Standing.UNSCORED]


def as_scores(grades: list[Grade]) -> list[Scored]:
    return [Scored(grade.row, grade.outcome == Standing.RIGHT) for grade in counted(grades)]
