"""What is kept of a run's answer to a row: its text, how it was graded, and what went wrong."""

from collections.abc import Iterator
from sys import intern
from typing import NamedTuple

from avlm.evals.choices.confidence import Belief, belief_of
from avlm.evals.choices.grading import Grade, Standing
from avlm.evals.choices.votes import vote_of
from avlm.evals.judge.verdict import LOWEST, Cause, Failure, Judged, Verdict
from avlm.evals.predictions import Predictions
from avlm.evals.record import Prediction
from avlm.runs.records import MCQ, OPEN_ENDED

PASS_MARK = 7  # the judge's "has the main point right"
UNGRADED = "not graded"
CONFIDENT = 0.9
MAX_TEXT = 4000
MAX_SAMPLE_TEXT = 400
_MAX_CAUSE = 200
_UNKNOWN_TYPE = f"Not scored: the evaluation_type is not {MCQ} or {OPEN_ENDED}"
_CAUSES = {Standing.CUT_OFF: "Cut off before an answer", Standing.UNREAD: "No choice could be read"}


class Answer(NamedTuple):
    """One run's answer to a row. Runs share those that are equal."""

    outcome: str
    text: str
    value: int | None = None  # 1 or 0 for a choice, or the judge's score; None if the row is in no mean
    reading: str = ""  # the letter that was read, or the judge's score
    true_letter: str = ""
    remark: str = ""
    causes: tuple[str, ...] = ()  # of failure, in words that other rows share
    belief: Belief | None = None
    samples: tuple[tuple[str, str], ...] = ()  # the letter that was read from each, and its text
    vote: str = ""

    @property
    def is_confidently_wrong(self) -> bool:
        if not self.belief or not self.true_letter:
            return False
        return self.belief.likeliest != self.true_letter and self.belief.probability >= CONFIDENT


def read_answers(predictions: Predictions, grades: list[Grade], judged: list[Judged]) -> Iterator[Answer]:
    grade_of, result_of = {grade.row: grade for grade in grades}, dict(judged)
    for row in predictions.rows:
        text = shortened(row.answer)
        if row.kind == MCQ:
            answer = _chosen(grade_of[row], text)._replace(belief=belief_of(row))
        elif row.kind == OPEN_ENDED:
            answer = _judged(row, result_of.get(row), text)
        else:
            answer = Answer(UNGRADED, text, remark=f"{_UNKNOWN_TYPE}.", causes=(_UNKNOWN_TYPE,))
        yield _failed(answer, row) if row.error else _with_samples(answer, row, grade_of.get(row))


def _with_samples(answer: Answer, row: Prediction, grade: Grade | None) -> Answer:
    if not (samples := row.record.get("samples")):
        return answer
    if grade:
        replies, vote = [(one.choice or "", one.row.answer) for one in grade.samples], vote_of(grade).choice
    else:
        replies, vote = [("", row.with_reply(one).answer) for one in samples], None
    # Interned, since most samples repeat a few texts.
    kept = tuple((letter, intern(shortened(text, MAX_SAMPLE_TEXT))) for letter, text in replies)
    return answer._replace(samples=kept, vote=shortened(vote or "", MAX_SAMPLE_TEXT))


def _chosen(grade: Grade, text: str) -> Answer:
    if grade.truth.problem:
        cause = f"Not scored: {grade.truth.problem}"
        return Answer(UNGRADED, text, None, grade.choice or "", remark=f"{cause}.", causes=(cause,))
    causes = (_CAUSES[grade.outcome],) if grade.outcome in _CAUSES else ()
    value = int(grade.outcome == Standing.RIGHT)
    return Answer(grade.outcome, text, value, grade.choice or "", grade.truth.letter or "", causes=causes)


def _judged(row: Prediction, result: Verdict | Failure | None, text: str) -> Answer:
    if isinstance(result, Verdict):
        outcome = Standing.RIGHT if result.score >= PASS_MARK else Standing.WRONG
        remark = result.reasoning and shortened(f"Judge: {result.reasoning}")
        return Answer(outcome, text, result.score, f"{result.score}/10", remark=remark)
    value = LOWEST if result and result.cause == Cause.NO_ANSWER else None
    causes = (f"Not judged: {result.message[:_MAX_CAUSE]}",) if result and value is None else ()
    if not row.error and (row.is_thinking or not row.answer):
        if row.is_cut_off:
            return Answer(Standing.CUT_OFF, text, value, causes=(_CAUSES[Standing.CUT_OFF], *causes))
        return Answer(Standing.UNREAD, text, value, causes=("The answer is empty", *causes))
    remark = shortened(result.message) if result and not row.error else ""
    return Answer(UNGRADED, text, value, remark=remark, causes=causes)


def _failed(answer: Answer, row: Prediction) -> Answer:
    error = cause = str(row.error)
    for path in filter(None, (row.clip, *(path for medium in row.media for path in (medium.path, *medium.frames)))):
        cause = cause.rpartition(f"{path.rstrip('/').rpartition('/')[2]}: ")[2]
    answer = answer._replace(causes=(f"Inference failed: {cause[:_MAX_CAUSE]}", *answer.causes))
    if row.kind == MCQ and answer.outcome == UNGRADED:
        return answer._replace(remark=shortened(f"{answer.remark} Inference failed too: {error}"))
    return answer._replace(outcome=Standing.FAILED, remark=shortened(error))


def shortened(text: str, limit: int = MAX_TEXT) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"
