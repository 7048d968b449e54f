"""The rows that the page's browser lists: each question once, with every run's answer to it."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from avlm.evals.choices.grading import Grade, Standing
from avlm.evals.comparison import row_keys
from avlm.evals.judge.verdict import Failure, Verdict
from avlm.evals.record import Prediction
from avlm.evals.report.runs import Run
from avlm.runs.records import MCQ, OPEN_ENDED

PASS_MARK = 7  # the judge's "has the main point right"
UNGRADED = "not graded"
UNKNOWN_TYPE = f"Not scored: the evaluation_type is not {MCQ} or {OPEN_ENDED}"
MAX_TEXT = 4000


class RunAnswer(NamedTuple):
    """One run's answer to a question, and how it was graded."""

    row: Prediction
    outcome: str
    reading: str = ""  # the letter that was read, or the judge's score
    remark: str = ""


@dataclass(frozen=True)
class Case:
    """One question, with every run's answer to it."""

    answers: list[RunAnswer | None]  # by run

    @property
    def given(self) -> list[RunAnswer]:
        return [answer for answer in self.answers if answer]

    @property
    def runs_disagree(self) -> bool:
        """On the option that they chose or, for an open-ended row, on being right."""
        graded = [answer for answer in self.given if answer.outcome != UNGRADED]
        letters = {answer.reading for answer in graded if answer.row.kind != OPEN_ENDED}
        return len(letters) > 1 or len({answer.outcome == Standing.RIGHT for answer in graded}) > 1

    @property
    def interest(self) -> int:
        return 3 * self.runs_disagree + any(answer.outcome == Standing.WRONG for answer in self.given)

    def as_json(self) -> dict[str, Any]:
        row = self.given[0].row
        return {
            "label": row.label,
            "class": row.groups["class"],
            "clip": row.clip,
            "question": _bounded(row.question),
            "truth": _bounded(row.truth),
            "disagree": self.runs_disagree,
            "answers": [
                answer and [answer.outcome, answer.reading, _bounded(answer.row.answer), _bounded(answer.remark)]
                for answer in self.answers
            ],
        }


def gather_cases(runs: list[Run]) -> list[Case]:
    cases: dict[Hashable, Case] = {}
    keys = row_keys([run.predictions.rows for run in runs])
    for number, run in enumerate(runs):
        for key, answer in zip(keys[number], _answers(run), strict=True):
            cases.setdefault(key, Case([None] * len(runs))).answers[number] = answer
    return list(cases.values())


def _answers(run: Run) -> Iterator[RunAnswer]:
    grades = {id(grade.row): grade for grade in run.grades}
    results = {id(row): result for row, result in run.verdicts.judged}
    for row in run.predictions.rows:
        if grade := grades.get(id(row)):
            yield _chosen(grade)
        elif row.error:
            yield RunAnswer(row, Standing.FAILED, remark=row.error)
        elif row.kind != OPEN_ENDED:
            yield RunAnswer(row, UNGRADED, remark=f"{UNKNOWN_TYPE}.")
        else:
            yield _judged(row, results.get(id(row)))


def _chosen(grade: Grade) -> RunAnswer:
    if grade.truth.problem:
        failure = f" Inference failed too: {grade.row.error}" if grade.row.error else ""
        return RunAnswer(grade.row, UNGRADED, grade.choice or "", f"Not scored: {grade.truth.problem}.{failure}")
    return RunAnswer(grade.row, grade.outcome, grade.choice or "", grade.row.error or "")


def _judged(row: Prediction, result: Verdict | Failure | None) -> RunAnswer:
    if isinstance(result, Verdict):
        outcome = Standing.RIGHT if result.score >= PASS_MARK else Standing.WRONG
        return RunAnswer(row, outcome, f"{result.score}/10", result.reasoning and f"Judge: {result.reasoning}")
    if row.is_thinking or not row.answer:
        return RunAnswer(row, Standing.CUT_OFF if row.is_cut_off else Standing.UNREAD)
    return RunAnswer(row, UNGRADED, remark=result.message if result else "")


def _bounded(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    return f"{text[: MAX_TEXT // 2]}\n[{len(text) - MAX_TEXT:,} characters left out]\n{text[-MAX_TEXT // 2 :]}"
