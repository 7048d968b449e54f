"""One record of a predictions file, as scores and reports read it."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from avlm.data.times import seconds_if_a_time
from avlm.evals.footage import Footage, Times, footage_of, read_media
from avlm.media.paths import Media
from avlm.runs.records import SUCCESS, clean_evaluation_type

GROUPINGS = ("class", "super_category", "fine_category")
COLUMN_GROUPINGS = ("task_type",)  # Video-MME's fourth; scores are split by it unasked, if the rows have it
NO_GROUP = "null"
_PLACEHOLDERS = re.compile(r"(?:(?:<image \d+>)?<(?:video|image|so_embedding|\|(?:video|image|audio)\w*\|)>\s*)+")
_CLIP_PLACEHOLDERS = re.compile(r"<video>(?:\n?<so_embedding>\n?)?|<so_embedding>\n?|<\|video\w*\|>")
_OPENING_PLACEHOLDERS = re.compile(r"\A(?:\s*<(?:video|video-sound|image|so_embedding|\|\w+\|)>)+")


@dataclass(frozen=True, slots=True, eq=False)
class Question:
    """What a row asked, which is the same in every run."""

    index: Any
    id: Any
    kind: str  # evaluation_type
    groups: dict[str, str]  # by each of GROUPINGS, and any of COLUMN_GROUPINGS that it has
    clip: str | None
    turns: list[tuple[str, str]]  # the prompt's roles and texts, without the media's placeholders
    truth: str
    media: Media  # as the run showed them; empty for one whole video, which is `clip`
    times: Times  # the row's start_time and end_time, whether or not the run trimmed to them

    @property
    def footage(self) -> Footage | None:
        """The cluster that the row belongs to."""
        return footage_of(self.clip, self.media)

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
        return Question(
            self.index, self.id, self.kind, self.groups, self.clip, self.turns, self.truth, self.media, self.times
        )

    def with_reply(self, sample: dict[str, Any]) -> "Prediction":
        """The row with that sample's answer, and with the sample as its record."""
        return replace(self, **_read_reply(sample), record=sample)

    def group(self, field: str) -> str:
        """The value of any column or field, as a name. Dots lead into an object, as in `metadata.court`."""
        # A column beats a field: in a sheet of points, `error` is the player's.
        if field not in GROUPINGS and (name := _name_in_column(self.columns, field)):
            return name
        return self.groups.get(field) or _text(_look_up(self.record, field), NO_GROUP)

    @property
    def columns(self) -> dict[str, Any]:
        """A flat row's cells, by the file's own headers."""
        return _columns(self.record)


def _columns(record: dict[str, Any]) -> dict[str, Any]:
    return columns if isinstance(columns := record.get("columns"), dict) else {}


def _groups(record: dict[str, Any]) -> dict[str, str]:
    groups = {grouping: _text(record.get(grouping), NO_GROUP) for grouping in GROUPINGS}
    return groups | {field: name for field in COLUMN_GROUPINGS if (name := _name_in_column(_columns(record), field))}


def _name_in_column(columns: dict[str, Any], field: str) -> str | None:
    """None if there is no such column."""
    headers = [field] if field in columns else [header for header in columns if plain_name(header) == plain_name(field)]
    return (_text(_look_up(columns, headers[0])).strip() or NO_GROUP) if headers else None


@lru_cache(maxsize=1024)
def plain_name(header: str) -> str:
    """The same for `Task Type` and `task_type`."""
    return "_".join(unicodedata.normalize("NFC", header).casefold().replace("_", " ").split())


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
    truth = _text(record.get("ground_truth")).strip()  # older records spell a NaN answer as "nan"
    media, was_shown = read_media(record.get("media")), bool(record.get("frame_indices") or record.get("used_audio"))
    return Prediction(
        index=record.get("index", place),
        id=record.get("id"),
        kind=clean_evaluation_type(_text(record.get("evaluation_type"))),
        groups=_groups(record),
        clip=_text(record.get("video-sound")) or None,
        turns=_turns(record.get("conversations"), was_shown, media),
        truth="" if truth == "nan" else truth,
        media=media,
        times=(seconds_if_a_time(record.get("start_time")), seconds_if_a_time(record.get("end_time"))),
        error=None if status == SUCCESS else _text(record.get("error")) or f"inference_status is {status!r}",
        record=record,
        **_read_reply(record),
    )


def _read_reply(sample: dict[str, Any]) -> dict[str, Any]:
    answer = _text(sample.get("prediction")).rpartition("</think>")[2].strip()
    is_thinking = "<think>" in answer
    is_cut_off = is_thinking or sample.get("finish_reason") == "length"
    return {"answer": answer, "is_cut_off": is_cut_off, "is_thinking": is_thinking}


def _text(value: Any, absent: str = "") -> str:
    is_absent = value is None or (isinstance(value, float) and math.isnan(value))
    return absent if is_absent else str(value)


def _turns(conversation: Any, was_shown: bool, media: Media) -> list[tuple[str, str]]:
    turns = [turn for turn in conversation if isinstance(turn, dict)] if isinstance(conversation, list) else []
    texts = [_text(turn.get("content")) for turn in turns]
    if len(media) > 1 or (media and media[0].kind != "video"):  # their placeholders may stand anywhere
        texts = [without_placeholders(text) for text in texts]
    elif was_shown and not any(map(_OPENING_PLACEHOLDERS.match, texts)):  # then the row put text before it
        texts = [_CLIP_PLACEHOLDERS.sub("", text, count=1) for text in texts]
    texts = [_OPENING_PLACEHOLDERS.sub("", text).strip() for text in texts]
    return [(_text(turn.get("role")), text) for turn, text in zip(turns, texts, strict=True)]


def without_placeholders(text: str) -> str:
    return _PLACEHOLDERS.sub("\n", text)


class _AboutARow(Protocol):
    @property
    def row(self) -> Question: ...


_Item = TypeVar("_Item", bound=_AboutARow)


def split_by(grouping: str, items: Iterable[_Item]) -> dict[str, list[_Item]]:
    """In order of the groups' names."""
    parts = defaultdict(list)
    for item in items:
        parts[item.row.groups.get(grouping, NO_GROUP)].append(item)
    return dict(sorted(parts.items()))
