"""Reads the objects of a JSONL file, or of a file that holds one JSON array."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from pydantic_core import from_json, to_json

from avlm.errors import RefusedError
from avlm.limits import MAX_NESTING, MAX_ROW_CHARACTERS
from avlm.text_files import open_text

_TOO_LONG = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters"
_TOO_DEEP = f"a row may nest at most {MAX_NESTING} levels deep"
_BLANKS = re.compile(r"\s*")
_ESCAPE = re.compile(r"\\(?:\\|u(?i:d[89ab]\w\w)\\u(?i:d[c-f]\w\w)|(?P<lone>u(?i:d[89a-f][\da-f]{2})))")
_ARRAY_START = re.compile(r"[\s\ufeff]*\[")


class JsonRow(NamedTuple):
    """One object of the file, as text and parsed."""

    line: int
    json: bytes
    fields: dict[str, Any]
    has_lone_surrogate: bool = False  # then each is a question mark in `json` and `fields`


def read_json_rows(path: Path, on_malformed: Callable[[int, str], None] | None = None) -> Iterator[JsonRow]:
    """A malformed line refuses the file, as skipping it would shift every index, unless `on_malformed` takes it."""
    try:
        with open_text(path) as file:
            for line, text, in_array in _row_texts(file):
                mended = _without_lone_surrogates(text)
                try:
                    fields = _parse(mended)
                except ValueError as error:
                    (on_malformed or _give_up)(line, str(error))
                else:
                    yield JsonRow(line, to_json(fields) if in_array else mended.encode(), fields, mended != text)
    except _MalformedError as error:
        line, cause = error.args
        raise RefusedError(f"{path}, line {line}: {cause}") from None


class _MalformedError(Exception):
    pass


def _give_up(line: int, cause: str) -> NoReturn:
    raise _MalformedError(line, cause)


def _without_lone_surrogates(text: str) -> str:
    """Half of an emoji, as cutting a string in JavaScript leaves, is valid JSON but no text."""
    return _ESCAPE.sub(lambda escape: "?" if escape["lone"] else escape[0], text) if "\\u" in text else text


def _parse(text: str) -> dict[str, Any]:
    try:
        value = from_json(text)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ValueError(_TOO_DEEP) from None
        if text == "{":
            raise ValueError("not valid JSON: each row must be on one line, or the file be one array") from None
        raise ValueError(f"not valid JSON: {str(error).replace('at line 1 column', 'at column')}") from None
    if not isinstance(value, dict):
        raise ValueError(f"a row should be a JSON object, not a {type(value).__name__}")
    if text.count("{") + text.count("[") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    return value


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _row_texts(file: IO[str]) -> Iterator[tuple[int, str, bool]]:
    """Each row's line and text, and whether it is an item of an array."""
    number, is_first = 0, True
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if is_first and (opening := _ARRAY_START.match(line)):
            yield from ((*item, True) for item in _Array(file, line[opening.end() :], number).items())
            return
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            _give_up(number, _TOO_LONG)
        if text := line.strip().lstrip("\ufeff"):  # files joined by `cat` keep their byte-order marks
            is_first = False
            yield number, text, False


class _Array:
    """Cuts an array into its items through a window, since the whole may be any size and all on one line."""

    def __init__(self, file: IO[str], start: str, line: int) -> None:
        self._file, self._window, self._line = file, start, line
        self._place = 0
        self._has_all = False

    def items(self) -> Iterator[tuple[int, str]]:
        if self._peek() == "]":
            self._take(1)
        else:
            yield self._item()
            while self._peek() == ",":
                self._take(1)
                yield self._item()
            if self._take(1) != "]":
                _give_up(self._line, "not valid JSON: the array lacks a comma or its closing bracket")
        if self._peek():
            _give_up(self._line, "not valid JSON: more follows the array's end")

    def _peek(self) -> str:
        """The next character after any blanks. The window then holds all of any row that is within the limit."""
        while True:
            blanks = _BLANKS.match(self._window, self._place)
            self._take(len(blanks[0]) if blanks else 0)
            if self._has_all or len(self._window) - self._place > MAX_ROW_CHARACTERS:
                return self._window[self._place : self._place + 1]
            more = self._file.read(2 * MAX_ROW_CHARACTERS)
            self._window, self._place, self._has_all = self._window[self._place :] + more, 0, not more

    def _take(self, length: int) -> str:
        text = self._window[self._place : self._place + length]
        self._place += len(text)
        self._line += text.count("\n")
        return text

    def _item(self) -> tuple[int, str]:
        self._peek()
        try:
            _, end = _find_end(self._window, self._place)
        except RecursionError:
            _give_up(self._line, _TOO_DEEP)
        except json.JSONDecodeError as error:
            reach = len(self._window) if error.msg.startswith("Unterminated") else error.pos
            if reach - self._place >= MAX_ROW_CHARACTERS:
                _give_up(self._line, _TOO_LONG)
            self._take(error.pos - self._place)
            _give_up(self._line, f"not valid JSON: {error.msg.removesuffix(' at')}")
        if end - self._place > MAX_ROW_CHARACTERS:
            _give_up(self._line, _TOO_LONG)
        return self._line, self._take(end - self._place)


_find_end = json.JSONDecoder(parse_int=str).raw_decode  # `int` has a limit on digits, which is not this step's to apply
