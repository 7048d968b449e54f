"""predictions.csv: each row's answer beside the input's own columns, a line at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from avlm.console import warn
from avlm.errors import RefusedError
from avlm.evals.choices.confidence import has_probabilities
from avlm.evals.choices.extras import BELIEF_KEYS, VOTE_KEYS, row_extras
from avlm.evals.choices.grading import Standing, grade_alone
from avlm.evals.csv_file import write_csv
from avlm.evals.footage import describe_medium
from avlm.evals.record import GROUPINGS, Prediction, plain_name, read_record
from avlm.evals.samples import require_valid_samples
from avlm.runs.journal import JournalIndex, RowState
from avlm.runs.merge import is_eval_file
from avlm.runs.records import MCQ

_CHOICE_KEYS = ("choice", "choice_text", "correct")
_ADDED = ("clip", "prediction", *_CHOICE_KEYS, *VOTE_KEYS, *BELIEF_KEYS, "status", "error", "index")
_STATUS = {
    RowState.LEFT: "not answered yet",
    RowState.FAILED: "failed",
    RowState.ANSWERED: "answered",
    RowState.TRUNCATED: "cut off",
}
_SPREADSHEET_LINES = 1 << 20


def write_answer_sheet(index: JournalIndex, path: Path) -> Path:
    """A row that is left has a line too, so that the lines stay level with the input's."""
    if is_eval_file(path):
        raise RefusedError(f"{path} is this run's eval file, and would be overwritten; move or rename it first")
    if len(index.states) >= _SPREADSHEET_LINES:
        warn(f"a spreadsheet will open only the first {_SPREADSHEET_LINES - 1:,} rows of {path.name}")
    own, added = _find_columns(_read_rows(index))
    return write_csv(path, chain([[*own, *_apart_from(own, added)]], _lines(index, own, added)))


def _read_rows(index: JournalIndex) -> Iterator[Prediction]:
    for line in index.lines():
        record = from_json(line, cache_strings="keys")
        require_valid_samples(record, f"row {record.get('index')} in the journals")
        yield read_record(record, 0)


def _lines(index: JournalIndex, own: list[str], added: list[str]) -> Iterator[list[Any]]:
    rows = _read_rows(index)
    for number, state in enumerate(map(RowState, index.states)):
        row = None if state == RowState.LEFT else next(rows)
        given, found = (_input_of(row), _answer_of(row)) if row else ({}, {})
        found |= {"status": _STATUS[state], "index": number}
        yield [*map(given.get, own), *map(found.get, added)]


def _find_columns(rows: Iterable[Prediction]) -> tuple[list[str], list[str]]:
    """The input's and ours. Rows of JSON may differ in their keys, so each new one goes after its row's last."""
    own, known, unwanted = list[str](), set[str](), {"clip", *_CHOICE_KEYS, *VOTE_KEYS, *BELIEF_KEYS}
    for row in rows:
        given = _input_of(row)
        if not known.issuperset(given):
            place = 0
            for header in given:
                if header not in known:
                    own.insert(place, header)
                place = own.index(header) + 1
            known.update(given)
        if row.clip and row.clip not in given.values():  # as when a folder's clips are each asked the questions
            unwanted.discard("clip")
        if row.kind == MCQ:
            unwanted.difference_update(_CHOICE_KEYS)
            if row.record.get("samples"):
                unwanted.difference_update(VOTE_KEYS)
            if has_probabilities(row):
                unwanted.difference_update(BELIEF_KEYS)
    return own, [name for name in _ADDED if name not in unwanted]


def _apart_from(own: list[str], added: list[str]) -> Iterator[str]:
    taken = set(map(plain_name, own))
    for name in added:
        names = (f"{'avlm_' * times}{name}" for times in range(len(own) + 1))
        yield next(free for free in names if free not in taken)


def _input_of(row: Prediction) -> dict[str, Any]:
    """A conversation has no columns, so it is given those of a flat row."""
    if row.columns:
        return row.columns
    record, metadata = row.record, row.record.get("metadata")
    cells = {
        **{key: record.get(key) for key in ("id", *GROUPINGS, "evaluation_type")},
        "video": row.clip,
        **{key: record.get(key) for key in ("start_time", "end_time")},
        "media": "\n".join(map(describe_medium, row.media)),
        "question": row.question,
        "answer": row.truth,
    }
    if isinstance(metadata, dict):
        cells |= {f"metadata.{key}": value for key, value in metadata.items()}
    else:
        cells["metadata"] = metadata
    return {header: value for header, value in cells.items() if value not in (None, "")}


def _answer_of(row: Prediction) -> dict[str, Any]:
    cells: dict[str, Any] = {"clip": row.clip, "prediction": row.answer, "error": row.error}
    if row.kind != MCQ:
        return cells
    grade, options = grade_alone(row)
    # A number, so that the column's mean is the accuracy of `avlm score`.
    correct = None if grade.outcome == Standing.UNSCORED else int(grade.outcome == Standing.RIGHT)
    cells |= {"choice": grade.choice, "choice_text": options.get(grade.choice or ""), "correct": correct}
    return cells | row_extras(grade)
