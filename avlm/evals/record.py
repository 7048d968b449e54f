"""One record of a predictions file, as scores and reports read it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from avlm.runs.records import SUCCESS, clean_evaluation_type

GROUPINGS = ("class", "super_category", "fine_category")
NO_GROUP = "null"
_CLIP_PLACEHOLDERS = re.compile(r"<video>(?:\n?<so_embedding>\n?)?|<\|video\w*\|>")
_OPENING_PLACEHOLDERS = re.compile(r"\A(?:\s*<(?:video|video-sound|image|so_embedding|\|\w+\|)>)+")


@dataclass(frozen=True, slots=True, eq=False)
class Question:
    """What a row asked, which is the same in every run."""

    index: Any
    id: Any
    kind: str  # evaluation_type
    groups: dict[str, str]  # by each of GROUPINGS
    clip: str | None
    turns: list[tuple[str, str]]  # the prompt's roles and texts, without the media's placeholders
    truth: str

    @property
    def question(self) -> str:
        return next((text for role, text in reversed(self.turns) if role == "user"), "")

    @property
    def label(self) -> str:
        return f"row {self.index}" if self.id is None else str(self.id)


@dataclass(frozen=True, slots=True, eq=False)
class Prediction(Question):
    """One row of the predictions."""

    answer: str
    error: str | None  # why inference failed
    is_cut_off: bool  # at the token limit
    is_thinking: bool  # the answer is a thought that never ended
    record: dict[str, Any]

    def without_answer(self) -> Question:
        return Question(self.index, self.id, self.kind, self.groups, self.clip, self.turns, self.truth)

    def group(self, field: str) -> str:
        """The value of any field of the record, as a name. Dots lead into an object, as in `metadata.court`."""
        return self.groups.get(field) or _text(_look_up(self.record, field), NO_GROUP)


def _look_up(value: Any, field: str) -> Any:
    if not isinstance(value, dict):
        return None
    if field not in value:
        outer, dot, inner = field.partition(".")
        return _look_up(value.get(outer), inner) if dot else None
    found = value[field]
    return json.dumps(found, sort_keys=True, ensure_ascii=False) if isinstance(found, dict | list | bool) else found


def read_record(record: dict[str, Any], place: int) -> Prediction:
    status = record.get("inference_status")
    answer = _text(record.get("prediction")).rpartition("</think>")[2].strip()
    truth = _text(record.get("ground_truth")).strip()  # older records spell a NaN answer as "nan"
    is_thinking = "<think>" in answer
    return Prediction(
        index=record.get("index", place),
        id=record.get("id"),
        kind=clean_evaluation_type(_text(record.get("evaluation_type"))),
        groups={grouping: _text(record.get(grouping), NO_GROUP) for grouping in GROUPINGS},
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


class _AboutARow(Protocol):
    @property
    def row(self) -> Question: ...


_Item = TypeVar("_Item", bound=_AboutARow)


def split_by(grouping: str, items: Iterable[_Item]) -> dict[str, list[_Item]]:
    """In order of the groups' names."""
    parts = defaultdict(list)
    for item in items:
        parts[item.row.groups[grouping]].append(item)
    return dict(sorted(parts.items()))
