"""A folder's predictions, whether avlm or the earlier tool wrote them."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from avlm.data.jsonl import read_entries
from avlm.errors import RefusedError
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.merge import PARTIAL_PREDICTIONS, PREDICTIONS
from avlm.runs.records import FAILED, SUCCESS

MCQ = "mcq"
OPEN_ENDED = "open_ended"
GROUPINGS = ("class", "super_category", "fine_category")
_NEEDED_KEYS = {"ground_truth", "prediction", "inference_status"}
_MEDIA_PLACEHOLDERS = re.compile(r"(?:\s*<(?:video|video-sound|image|so_embedding|\|\w+\|)>)+")


@dataclass(frozen=True, slots=True)
class Prediction:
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
        for _, text, record in read_entries(path):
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

    def has_changed(self) -> bool:
        return _version(self.path) != self.version

    def of_kind(self, kind: str) -> list[Prediction]:
        return [row for row in self.rows if row.kind == kind]

    def provenance(self) -> dict[str, Any]:
        """What a file of results was made from."""
        return {"file": self.path.name, "sha256": self.digest, "rows": len(self.rows), "partial": self.is_partial}

    def caveats(self) -> list[str]:
        caveats = []
        if self.is_partial:
            whole = f" of {self.info.rows:,}" if self.info else ""
            caveats.append(f"the predictions are partial: {len(self.rows):,}{whole} rows, and no random sample of them")
        elif self.info and self.info.attempts and self.info.attempts[-1].outcome != "finished":
            caveats.append("the run's last attempt hasn't finished, so its journals may hold newer answers than these")
        if others := Counter(row.kind for row in self.rows if row.kind not in (MCQ, OPEN_ENDED)):
            kinds = ", ".join(repr(kind) for kind, _ in others.most_common(3))
            caveats.append(
                f"{others.total():,} rows aren't scored: their evaluation_type is {kinds}, not {MCQ} or {OPEN_ENDED}"
            )
        statuses = (row.record.get("inference_status") for row in self.rows)
        if odd := [status for status in statuses if status not in (SUCCESS, FAILED)]:
            caveats.append(f"{len(odd):,} rows count as failed: their inference_status is {odd[0]!r}, not {SUCCESS}")
        unsure = [row for row in self.rows if "finish_reason" not in row.record and not row.is_thinking]
        if 0 < (ended := sum(map(_has_ended_a_thought, unsure))) < len(unsure):
            caveats.append(
                f"only {ended:,} replies end a thought with </think>. If the run had reasoning on, the other "
                f"{len(unsure) - ended:,} were cut off, and their unfinished thoughts are scored as answers"
            )
        return caveats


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
    is_thinking = "<think>" in answer
    return Prediction(
        index=record.get("index", place),
        id=record.get("id"),
        kind=_text(record.get("evaluation_type"), "null"),
        groups={grouping: _text(record.get(grouping), "null") for grouping in GROUPINGS},
        clip=_text(record.get("video-sound")) or None,
        turns=_turns(record.get("conversations")),
        truth=_text(record.get("ground_truth")).strip(),
        answer=answer,
        error=None if status == SUCCESS else _text(record.get("error")) or f"inference_status is {status!r}",
        is_cut_off=is_thinking or record.get("finish_reason") == "length",
        is_thinking=is_thinking,
        record=record,
    )


def _text(value: Any, absent: str = "") -> str:
    return absent if value is None else str(value)


def _turns(conversation: Any) -> list[tuple[str, str]]:
    turns = [turn for turn in conversation if isinstance(turn, dict)] if isinstance(conversation, list) else []
    return [(_text(turn.get("role")), _without_placeholders(_text(turn.get("content")))) for turn in turns]


def _without_placeholders(text: str) -> str:
    match = _MEDIA_PLACEHOLDERS.match(text)
    return text[match.end() if match else 0 :].strip()


def _has_ended_a_thought(row: Prediction) -> bool:
    return "</think>" in _text(row.record.get("reasoning_trace"))


def _mark_unfinished_thoughts(rows: list[Prediction]) -> list[Prediction]:
    """The earlier tool records no finish_reason. Where most of a run's thoughts end, one without an end was cut."""
    ended = [_has_ended_a_thought(row) for row in rows]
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
