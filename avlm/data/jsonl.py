"""Reads the objects of a JSONL file, or of a file that holds one JSON array."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic_core import from_json, to_json

from avlm.errors import RefusedError
from avlm.limits import MAX_NESTING, MAX_ROW_CHARACTERS
from avlm.text_files import open_text

_TOO_LONG = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters"
_TOO_DEEP = f"a row may nest at most {MAX_NESTING} levels deep"
_NEXT_WORD = re.compile(r"\S|\Z")
_ESCAPE = re.compile(r"\\(?:\\|u(?i:d[89ab]\w\w)\\u(?i:d[c-f]\w\w)|(?P<lone>u(?i:d[89a-f][\da-f]{2})))")
_ARRAY_START = re.compile(r"[\s\ufeff]*\[")
_find_end = json.JSONDecoder(parse_int=str).raw_decode  # `int` has a limit on digits, which is not this step's to apply


class JsonRow(NamedTuple):
    """One object of the file, as text and parsed."""

    line: int
    json: bytes
    fields: dict[str, Any]
    has_lone_surrogate: bool = False  # then each is a question mark in `json` and `fields`


class _MalformedError(Exception):
    """A fault that refuses the whole file. Its arguments are the line and the cause."""


def read_json_rows(path: Path, on_malformed: Callable[[int, str], None] | None = None) -> Iterator[JsonRow]:
    """A malformed line refuses the file, as skipping it would shift every index, unless `on_malformed` takes it."""
    try:
        with open_text(path) as file:
            for line, text, in_array in _row_texts(file):
                try:
                    fields, mended = _parse(text)
                except ValueError as error:
                    if on_malformed is None:
                        raise _MalformedError(line, error) from None
                    on_malformed(line, str(error))
                else:
                    yield JsonRow(line, to_json(fields) if in_array else mended.encode(), fields, mended is not text)
    except _MalformedError as error:
        raise RefusedError("{}, line {}: {}".format(path, *error.args)) from None


def _parse(text: str) -> tuple[dict[str, Any], str]:
    """Also gives the text, which is another one if it had to be mended."""
    try:
        value = from_json(text, cache_strings="keys")
    except ValueError as error:
        # Half of an emoji, as cutting a string in JavaScript leaves, is valid JSON but no text.
        if (mended := _ESCAPE.sub(lambda escape: "?" if escape["lone"] else escape[0], text)) != text:
            return _parse(mended)
        if "recursion limit" in str(error):
            raise ValueError(_TOO_DEEP) from None
        if text == "{":
            raise ValueError("not valid JSON: each row must be on one line, or the file be one array") from None
        raise ValueError(f"not valid JSON: {str(error).replace('at line 1 column', 'at column')}") from None
    if not isinstance(value, dict):
        raise ValueError(f"a row should be a JSON object, not a {type(value).__name__}")
    if text.count("{") + text.count("[") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    return value, text


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _row_texts(file: IO[str]) -> Iterator[tuple[int, str, bool]]:
    """Each row's line and text, and whether it is an item of an array."""
    number, is_first = 0, True
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if is_first and (bracket := _ARRAY_START.match(line)):
            yield from _array_items(file, line[bracket.end() :], number)
            return
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            raise _MalformedError(number, _TOO_LONG)
        if text := line.strip().lstrip("\ufeff"):  # files joined by `cat` keep their byte-order marks
            is_first = False
            yield number, text, False


def _array_items(file: IO[str], window: str, line: int) -> Iterator[tuple[int, str, bool]]:
    """Moves json's own scanner over a window, since the whole may be any size and all on one line.

    ijson refuses NaN and long integers, json-stream refuses lone surrogates, and neither tells an item's line.
    """
    place, allowed = 0, "item]"
    while True:
        start = word.start() if (word := _NEXT_WORD.search(window, place)) else place
        line, place = line + window.count("\n", place, start), start
        if len(window) - place <= MAX_ROW_CHARACTERS and (more := file.read(2 * MAX_ROW_CHARACTERS)):
            window, place = window[place:] + more, 0
        elif allowed == "end":
            if place == len(window):
                return
            raise _MalformedError(line, "not valid JSON: more follows the array's end")
        elif window.startswith("]", place) and "]" in allowed:
            place, allowed = place + 1, "end"
        elif allowed == ",]":
            if not window.startswith(",", place):
                raise _MalformedError(line, "not valid JSON: the array lacks a comma or its closing bracket")
            place, allowed = place + 1, "item"
        else:
            text = _item_at(window, place, line)
            yield line, text, True
            line, place, allowed = line + text.count("\n"), place + len(text), ",]"


def _item_at(window: str, place: int, line: int) -> str:
    try:
        _, end = _find_end(window, place)
    except RecursionError:
        raise _MalformedError(line, _TOO_DEEP) from None
    except json.JSONDecodeError as error:
        end = len(window) if error.msg.startswith("Unterminated") else error.pos
        if end - place < MAX_ROW_CHARACTERS:
            cause = f"not valid JSON: {error.msg.removesuffix(' at')}"
            raise _MalformedError(line + window.count("\n", place, error.pos), cause) from None
        raise _MalformedError(line, _TOO_LONG) from None
    if end - place > MAX_ROW_CHARACTERS:
        raise _MalformedError(line, _TOO_LONG)
    return window[place:end]
