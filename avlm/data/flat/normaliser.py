"""The one way from a flat record to a row, whatever file it came from."""

import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from avlm.config.columns import LABELS, parse_columns
from avlm.config.parts import Data
from avlm.data.flat.cells import as_list, as_text, is_blank, names_media
from avlm.data.flat.choices import ground_truth, options_within, read_options, with_options
from avlm.data.flat.headers import MEDIA, Roles, find_roles
from avlm.data.times import seconds
from avlm.data.written import CONVERSATION_KEYS
from avlm.errors import RefusedError, RowError
from avlm.media.paths import is_still

Value = TypeVar("Value")
_FRAME_SETTINGS = ("fps", "nframes", "max_frames")
_EXPONENT = re.compile(r"\d+(\.\d+)?[eE][-+]?\d\d?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:( )\d{3}(?:[.,]\d+)?|,\d{3}\.\d+)")  # where the mark can be nothing else
_BEFORE_NOON = re.compile(r"(\d\d?)(:\d\d:[\d.]+)\sAM")  # LibreOffice saves a typed 0:00:05 as 12:00:05 AM


class Normalised(NamedTuple):
    """A flat row in the HF conversation form. One with a problem has all that could be read, so it still counts."""

    fields: dict[str, Any]
    problem: str | None


class Normaliser:
    """Reads flat records by a run's `columns` and `answer_format`."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self.named = parse_columns(data.columns or "")
        self.roles = lru_cache(maxsize=256)(lambda headers: find_roles(headers, self.named))

    def roles_of(self, record: dict[str, Any]) -> Roles | None:
        """None unless the record is a flat row: one with a question and no conversation."""
        for key in CONVERSATION_KEYS:
            if isinstance(record.get(key), list | dict):
                return None
        roles = self.roles(tuple(record))
        return roles if "question" in roles.headers else None

    def normalise(self, record: dict[str, Any], roles: Roles) -> Normalised:
        """What only a setting can settle refuses the file. Any other fault is the row's problem."""
        if roles.clash:
            raise RefusedError(roles.clash)
        return _FlatRow(record, roles, self.data).normalised()


class _FlatRow:
    """A record while it is read. A cell that can't be read counts as blank, and the first such is the problem."""

    def __init__(self, record: dict[str, Any], roles: Roles, data: Data) -> None:
        self._record, self._roles, self._data = record, roles, data
        self._problems: list[str] = []

    def normalised(self) -> Normalised:
        record, headers = self._record, self._roles.headers
        question, options, answer = self._cell("question", as_text) or "", [], self._cell("answer", as_text) or ""
        if not question:
            self._problems.append("the question is empty; if the row is a total or a note, remove it")
        try:
            listed = read_options({header: record[header] for header in headers.get("options", ())})
            options = listed or options_within(question)
            question = with_options(question, listed)
            answer = ground_truth(answer, options, self._data.answer_format)
            is_multiple_choice = bool(options)
        except RowError as error:
            self._problems.append(str(error))
            is_multiple_choice = True

        fields = {role: label for role in LABELS if role in headers and (label := self._cell(role, _label)) is not None}
        fields.setdefault("evaluation_type", "mcq" if is_multiple_choice else "open_ended")
        fields |= self._filled(("start_time", "end_time"), _time if self._data.trim is not False else _time_or_label)
        fields |= self._filled(_FRAME_SETTINGS, _number)
        fields |= {header: record[header] for header in self._roles.settings if not is_blank(record[header])}
        turns = [{"role": "user", "content": [*self._media(), {"type": "text", "text": question}]}]
        if system := self._cell("system", as_text):
            turns.insert(0, {"role": "system", "content": [{"type": "text", "text": system}]})
        if answer:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        return Normalised(fields | {"conversation": turns}, next(iter(self._problems), None))

    def _read(self, header: str, read: Callable[[Any, str], Value]) -> Value | None:
        try:
            return read(self._record[header], header)
        except RowError as error:
            self._problems.append(str(error))
            return None

    def _cell(self, role: str, read: Callable[[Any, str], Value]) -> Value | None:
        headers = self._roles.headers.get(role)
        return self._read(headers[0], read) if headers else None

    def _filled(self, roles: tuple[str, ...], read: Callable[[Any, str], Any]) -> dict[str, Any]:
        present = (role for role in roles if role in self._roles.headers)
        return {role: value for role in present if (value := self._cell(role, read)) is not None}

    def _media(self) -> list[dict[str, Any]]:
        columns = [(kind, header) for kind in MEDIA for header in self._roles.headers.get(kind, ())]
        of_a_video = self._filled(("video_start", "video_end"), _time) | self._filled(("sample_fps",), _number)
        parts = []
        for kind, header in columns:
            paths = self._read(header, _paths) or []
            if kind != "video" and paths and "." not in paths[0]:
                self._problems.append(f'`{header}` names no file; if the column is only a note, set columns: "{kind}="')
            elif kind == "video" and len(paths) > 1 and all(map(is_still, paths)):
                parts.append({"type": kind, "video": paths, **of_a_video})
            else:
                parts += [{"type": kind, "path": path, **(of_a_video if kind == "video" else {})} for path in paths]
        if of_a_video and not any(part["type"] == "video" for part in parts):
            self._problems.append(f"the row has `{next(iter(of_a_video))}` but no video")
        if not parts and not self._data.text_only:
            self._require_no_clip_meant([header for _, header in columns])
        return parts

    def _require_no_clip_meant(self, headers: list[str]) -> None:
        """In a sheet, a blank often stands for the cell above. Asked as text alone, the row would get a guess."""
        if headers:
            self._problems.append(f"`{headers[0]}` is empty; give each row its clip")
        for header in self._roles.others:
            if names_media(self._record[header]):
                self._problems.append(
                    f'the row has no `video`; if `{header}` is its clip, set columns: "video={header}"'
                )


def kept_columns(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, which is how pandas writes a blank."""
    return {key: None if isinstance(cell, float) and math.isnan(cell) else cell for key, cell in record.items()}


def _label(value: Any, header: str) -> Any:
    if is_blank(value):
        return None
    with suppress(RowError):  # it changes no answer
        return as_text(value, header) if isinstance(value, str) else value
    return value


def _time(value: Any, header: str) -> float | None:
    try:
        return seconds(_unformatted(value) if isinstance(value, str) else value)
    except RowError as error:
        raise RowError(f"`{header}`: {error}") from None


def _unformatted(time: str) -> str | float:
    """A spreadsheet saves a cell as it shows it."""
    time = unicodedata.normalize("NFKC", time)
    if clock := _BEFORE_NOON.fullmatch(time):
        return f"{int(clock[1]) % 12}{clock[2]}"
    if grouped := _THOUSANDS.fullmatch(time):
        return time.replace(grouped[1] or ",", "")
    return float(time) if _EXPONENT.fullmatch(time) else time


def _time_or_label(value: Any, header: str) -> Any:
    with suppress(RowError):
        return _time(value, header)
    return value


def _number(value: Any, header: str) -> float | None:
    if not (text := as_text(value, header)):
        return None
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        raise RowError(f"`{header}` should be a number, not {text!r:.40}") from None
    return int(number) if number.is_integer() else number


def _paths(value: Any, header: str) -> list[str]:
    listed = as_list(value.strip()) if isinstance(value, str) else value if isinstance(value, list) else None
    items = [value] if listed is None else listed
    if any(isinstance(item, dict) for item in items):
        raise RowError(f"`{header}` holds data and not a path; save it as a file, and give the path")
    texts = ((item, as_text(item, header)) for item in items)
    # The accents stay as they were typed. A backslash is Windows' separator.
    return [(item.strip() if isinstance(item, str) else text).replace("\\", "/") for item, text in texts if text]
