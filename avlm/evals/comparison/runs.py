"""Reads runs one at a time, scores them afresh, and keeps only what a comparison needs of each."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from avlm.errors import RefusedError, list_names
from avlm.evals.cells import earlier_predictions_caveat
from avlm.evals.choices.confidence import confidence_caveats
from avlm.evals.choices.extras import tally_extras
from avlm.evals.choices.grading import Grade, Grader
from avlm.evals.choices.results import macro_accuracy, tally_grades, truth_caveats
from avlm.evals.comparison.answers import Answer, read_answers
from avlm.evals.comparison.measures import JUDGE, MEASURES, Earned, Figure, Measure, figure_of, figures_by
from avlm.evals.comparison.members import Member
from avlm.evals.intervals import Estimate
from avlm.evals.judge.results import scores_with_unanswered, tally_verdicts
from avlm.evals.judge.saved import read_saved
from avlm.evals.predictions import Predictions, caveats_of
from avlm.evals.record import COLUMN_GROUPINGS, GROUPINGS, NO_GROUP, Prediction, Question
from avlm.runs.info import RunInfo
from avlm.runs.records import OPEN_ENDED
from avlm.runs.sweep import Cell

_Shared = TypeVar("_Shared", bound=Hashable)
Frames = tuple[int, ...] | None  # those that the model saw; None if the run didn't record them


@dataclass(frozen=True, eq=False)
class Run:
    """A run's answers and figures, and the caveats on them."""

    name: str
    cell: Cell | None
    source: Predictions  # without its rows
    provenance: dict[str, Any]
    fingerprint: Hashable  # of the rows that it set out to answer, if it recorded that
    questions: tuple[Question, ...]  # these three are by row
    answers: list[Answer]
    frames: list[Frames]
    figures: dict[Measure, Figure]  # only those that it has
    splits: dict[tuple[Measure, str], dict[str, Figure]]  # by a field of the records, and its value
    macro: Estimate
    choices: dict[str, Any]  # the counts of mcq_results.json
    verdicts: dict[str, Any]  # those of llm_judge_results.json
    extras: dict[str, Any]  # `samples`, `confidence` and `thinking` of mcq_results.json, if it has them
    judge: str | None
    is_judged_in_part: bool
    open_ended: int
    failed: int
    caveats: list[str]

    @property
    def folder(self) -> Path:
        return self.source.folder

    @property
    def info(self) -> RunInfo | None:
        return self.source.info

    @property
    def settings(self) -> dict[str, Any]:
        return self.info.settings if self.info else {}

    @property
    def is_partial(self) -> bool:
        return self.provenance["partial"]

    def unanswered(self, measure: Measure) -> int:
        """The rows that count towards the measure, though they failed or had no readable answer."""
        if measure == JUDGE:
            return self.verdicts["num_unanswered"]
        return self.choices["num_parse_failed"] + self.choices["num_infer_failed"]

    def values(self, measure: Measure) -> list[int | None]:
        """What each row earned, if it counts towards the measure."""
        kind = measure.kind if measure in self.figures else None
        rows = zip(self.questions, self.answers, strict=True)
        return [answer.value if question.kind == kind else None for question, answer in rows]


class RunReader:
    """Reads runs by one rule. They share whatever is equal, so hundreds of them fit in memory."""

    def __init__(self, strict: bool, fields: Sequence[str]) -> None:
        """Besides the usual groupings, figures are split by each of `fields`."""
        self._grader, self._fields = Grader(strict), list(dict.fromkeys([*GROUPINGS, *COLUMN_GROUPINGS, *fields]))
        self._unseen, self._seen = list(fields), dict[str, None]()
        self._questions: dict[Hashable, Question] = {}
        self._shared: dict[Any, Any] = {}

    def read(self, member: Member) -> Run:
        predictions = Predictions.read(member.folder)
        self._look_for_fields(predictions.rows)
        grades, saved = self._grader.grade_all(predictions), read_saved(predictions)
        answers = list(map(self._share, read_answers(predictions, grades, saved.judged)))
        earned = _earned(predictions.rows, answers, grades)
        if not scores_with_unanswered(saved.judged):  # the judge failed on every answer
            earned.pop(JUDGE, None)
        extras = tally_extras(predictions, grades)
        on_confidence = confidence_caveats(grades, extras.get("confidence"))
        caveats = [*caveats_of(predictions), *truth_caveats(grades), *on_confidence, *saved.caveats]
        if member.cell and member.cell.error:
            caveats.append(earlier_predictions_caveat(member.cell))
        data = _fingerprint_of_rows(predictions.info)
        return Run(
            name=member.name,
            cell=member.cell,
            source=replace(predictions, rows=[]),
            provenance=predictions.provenance(),
            fingerprint=data,
            questions=self._share(tuple(self._question(row, data) for row in predictions.rows)),
            answers=answers,
            frames=[self._share(_frames(row)) for row in predictions.rows],
            figures={measure: figure_of(items, measure) for measure, items in earned.items()},
            splits={(m, field): figures_by(field, earned[m], m) for m in earned for field in self._fields},
            macro=macro_accuracy(grades),
            choices=tally_grades(grades),
            verdicts=tally_verdicts(saved.judged),
            extras=extras,
            judge=saved.judge,
            is_judged_in_part=saved.is_limited,
            open_ended=len(predictions.of_kind(OPEN_ENDED)),
            failed=sum(bool(row.error) for row in predictions.rows),
            caveats=caveats,
        )

    def require_fields(self) -> None:
        """Refuses a field that no record of any run has had."""
        if self._unseen:
            field, known = self._unseen[0], list(self._seen)
            close = get_close_matches(field, known, 1) or [name for name in known if name == f"metadata.{field}"]
            mend = f"did you mean {close[0]}?" if close else f"they have {list_names(known, 40)}"
            raise RefusedError(f"--by {field}: no record has a value for it; {mend}")

    def _look_for_fields(self, rows: list[Prediction]) -> None:
        self._unseen = [field for field in self._unseen if all(row.group(field) == NO_GROUP for row in rows)]
        for row in rows if self._unseen else []:
            fields = chain(row.columns.items(), row.record.items())
            self._seen |= dict.fromkeys(key for key, value in fields if value not in (None, "") and key != "columns")
            if isinstance(metadata := row.record.get("metadata"), dict):
                self._seen |= dict.fromkeys(f"metadata.{key}" for key, value in metadata.items() if value is not None)

    def _share(self, value: _Shared) -> _Shared:
        return self._shared.setdefault(value, value)

    def _question(self, row: Prediction, data: Hashable) -> Question:
        """Runs on equal data files asked the same, even if a row failed in one before its question was recorded."""
        key = (str(row.index), str(row.id), row.kind, *row.groups.values(), row.clip, row.truth, data or row.question)
        if key not in self._questions:
            self._questions[key] = row.without_answer()
        first = self._questions[key]
        if (first.media, first.times) == (shown := (row.media, row.times)):  # which `trim` may change
            return first
        return self._questions.setdefault((key, shown), replace(first, media=row.media, times=row.times))


def _earned(rows: list[Prediction], answers: list[Answer], grades: list[Grade]) -> dict[Measure, list[Earned]]:
    options, measure_of = {grade.row: grade.options for grade in grades}, {m.kind: m for m in MEASURES}
    earned: dict[Measure, list[Earned]] = {}
    for row, answer in zip(rows, answers, strict=True):
        if answer.value is not None:
            earned.setdefault(measure_of[row.kind], []).append(Earned(row, answer.value, options.get(row, 0)))
    return earned


def _frames(row: Prediction) -> Frames:
    if "frame_indices" not in row.record:
        return None
    indices = row.record["frame_indices"]
    are_usable = isinstance(indices, list) and all(type(index) is int and index >= 0 for index in indices)
    return tuple(indices) if are_usable else ()


def _fingerprint_of_rows(info: RunInfo | None) -> Hashable:
    return info and info.fingerprints.get("data") and (info.fingerprints["data"], info.fingerprints.get("selection"))
