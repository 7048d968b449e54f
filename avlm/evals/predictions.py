"""A folder's predictions, whether avlm or the earlier tool wrote them."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from avlm.data.evaluation_type import MCQ, OPEN_ENDED, clean_evaluation_type
from avlm.data.jsonl import read_entries
from avlm.errors import RefusedError
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.merge import PARTIAL_PREDICTIONS, PREDICTIONS
from avlm.runs.records import SUCCESS

GROUPINGS = ("class", "super_category", "fine_category")
_NEEDED_KEYS = {"ground_truth", "prediction", "inference_status"}
_CLIP_PLACEHOLDERS = re.compile(r"<video>(?:\n?<so_embedding>\n?)?|<\|video\w*\|>")
_OPENING_PLACEHOLDERS = re.compile(r"\A(?:\s*<(?:video|video-sound|image|so_embedding|\|\w+\|)>)+")


@dataclass(frozen=True, slots=True)
class Prediction:
    """One row of the predictions."""

    index: Any
    id: Any
    kind: str  # evaluation_type
    groups: dict[str, str]  # by each of GROUPINGS; "null" where the row has none
    clip: str | None
    turns: list[tuple[str, str]]  # the prompt's roles and texts, without the media's placeholders
    truth: str
    answer: str
    error: str | None  # why inference failed
    is_cut_off: bool  # at the token limit
    is_thinking: bool  # the answer is a thought that never ended
    record: dict[str, Any]

    @property
    def question(self) -> str:
        return next((text for role, text in reversed(self.turns) if role == "user"), "")

    @property
    def label(self) -> str:
        return f"row {self.index}" if self.id is None else str(self.id)


@dataclass(frozen=True)
class Predictions:
    """A file of predictions, and the record of the run that wrote it."""

    path: Path
    rows: list[Prediction]
    info: RunInfo | None  # the earlier tool wrote none
    digest: str
    version: tuple[int, int] | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = _find(folder)
        version, digest, rows = _version(path), hashlib.sha256(), list[Prediction]()
        missing = set(_NEEDED_KEYS)
        for _, text, record, _ in read_entries(path):
            digest.update(text + b"\n")
            rows.append(_parse(record, len(rows)))
            missing.difference_update(record)
        if not rows:
            raise RefusedError(f"{path} holds no rows")
        if missing:
            raise RefusedError(f"{path} holds no predictions: no row has {' or '.join(sorted(missing))}")
        info = RunInfo.read(folder) if (folder / RUN_INFO).exists() else None
        return cls(path, _mark_unfinished_thoughts(rows), info, digest.hexdigest(), version)

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def is_partial(self) -> bool:
        return self.path.name == PARTIAL_PREDICTIONS or bool(self.info and len(self.rows) < self.info.rows)

    @property
    def is_sample(self) -> bool:
        """Whether max_inference_samples left out rows of the eval file."""
        if not self.info:
            return False
        if self.info.rows_in_file is not None:
            return self.info.rows < self.info.rows_in_file
        # Format 1 has only the setting. A limit that the rows didn't reach left none out.
        return 0 < (self.info.settings.get("max_inference_samples") or 0) <= self.info.rows

    def has_changed(self) -> bool:
        return _version(self.path) != self.version

    def of_kind(self, kind: str) -> list[Prediction]:
        return [row for row in self.rows if row.kind == kind]

    def of_no_known_kind(self) -> list[Prediction]:
        return [row for row in self.rows if row.kind not in (MCQ, OPEN_ENDED)]

    def provenance(self) -> dict[str, Any]:
        """What a file of results was made from."""
        return {
            "file": self.path.name,
            "sha256": self.digest,
            "rows": len(self.rows),
            "partial": self.is_partial,
            "sample": self.is_sample,
        }


def _find(folder: Path) -> Path:
    try:
        names = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise RefusedError(f"{folder}: {error.strerror}; name the folder that holds {PREDICTIONS}") from None
    for name in (PREDICTIONS, PARTIAL_PREDICTIONS):
        if name in names:
            return folder / name
    mend = "; the run hasn't finished, and `avlm merge` writes the rows that are done" * (RUN_INFO in names)
    raise RefusedError(f"{folder} has no {PREDICTIONS}{mend}")


def _version(path: Path) -> tuple[int, int] | None:
    """Enough to notice that the file was written again."""
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None


def _parse(record: dict[str, Any], place: int) -> Prediction:
    status = record.get("inference_status")
    answer = _text(record.get("prediction")).rpartition("</think>")[2].strip()
    truth = _text(record.get("ground_truth")).strip()  # older records spell a NaN answer as "nan"
    is_thinking = "<think>" in answer
    return Prediction(
        index=record.get("index", place),
        id=record.get("id"),
        kind=clean_evaluation_type(_text(record.get("evaluation_type"))),
        groups={grouping: _text(record.get(grouping), "null") for grouping in GROUPINGS},
        clip=_text(record.get("video-sound")) or None,
        turns=_turns(record.get("conversations"), saw_a_clip=bool(record.get("frame_indices"))),
        truth="" if truth == "nan" else truth,
        answer=answer,
        error=None if status == SUCCESS else _text(record.get("error")) or f"inference_status is {status!r}",
        is_cut_off=is_thinking or record.get("finish_reason") == "length",
        is_thinking=is_thinking,
        record=record,
    )


def _text(value: Any, absent: str = "") -> str:
    is_absent = value is None or (isinstance(value, float) and math.isnan(value))
    return absent if is_absent else str(value)


def _turns(conversation: Any, saw_a_clip: bool) -> list[tuple[str, str]]:
    turns = [turn for turn in conversation if isinstance(turn, dict)] if isinstance(conversation, list) else []
    texts = [_text(turn.get("content")) for turn in turns]
    if saw_a_clip and not any(map(_OPENING_PLACEHOLDERS.match, texts)):  # then the row put text before it
        texts = [_CLIP_PLACEHOLDERS.sub("", text, count=1) for text in texts]
    texts = [_OPENING_PLACEHOLDERS.sub("", text).strip() for text in texts]
    return [(_text(turn.get("role")), text) for turn, text in zip(turns, texts, strict=True)]


def has_ended_a_thought(row: Prediction) -> bool:
    return "</think>" in _text(row.record.get("reasoning_trace"))


def _mark_unfinished_thoughts(rows: list[Prediction]) -> list[Prediction]:
    """The earlier tool records no finish_reason. Where most of a run's thoughts end, one without an end was cut."""
    ended = [has_ended_a_thought(row) for row in rows]
    if 2 * sum(ended) <= len(rows):
        return rows
    return [
        row if has_ended or "finish_reason" in row.record else replace(row, is_cut_off=True, is_thinking=True)
        for row, has_ended in zip(rows, ended, strict=True)
    ]


class _AboutARow(Protocol):
    @property
    def row(self) -> Prediction: ...


_Item = TypeVar("_Item", bound=_AboutARow)


def split_by(grouping: str, items: Iterable[_Item]) -> dict[str, list[_Item]]:
    """In order of the groups' names."""
    parts = defaultdict(list)
    for item in items:
        parts[item.row.groups[grouping]].append(item)
    return dict(sorted(parts.items()))
