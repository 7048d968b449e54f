"""Reads the objects of a JSONL file, or of a file that holds one JSON array."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

import ijson
from pydantic_core import from_json, to_json

from avlm.errors import RefusedError
from avlm.limits import MAX_NESTING, MAX_ROW_CHARACTERS
from avlm.text_files import open_text

_Refuse = Callable[[int, str], NoReturn]  # given the line and the cause
_TOO_LONG = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters"
_TOO_DEEP = f"a row may nest at most {MAX_NESTING} levels deep"
_ESCAPE = re.compile(r"\\(?:\\|u(?i:d[89ab]\w\w)\\u(?i:d[c-f]\w\w)|(?P<lone>u(?i:d[89a-f][\da-f]{2})))")
_ARRAY_START = re.compile(r"[\s\ufeff]*\[")
# Text up to the next brace or line end, so that an object begins and ends with a piece. Strings stay whole.
_PIECE = re.compile(r'\{?(?:[^{}\n"]++|"(?:[^"\\\n]++|\\.?)*+"?)*+[}\n]?')
_NOT_OBJECTS = {"end_array": "[]", "null": "null", "boolean": "true", "number": "0", "string": '""'}  # by kind alone
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_IN_PLAIN_WORDS = {
    "premature EOF": "the array lacks its closing bracket",
    "trailing garbage": "more follows the array",
    "unallowed token at this point in JSON text": "a value is missing, or a comma is left over",
}


class JsonRow(NamedTuple):
    """One object of the file, as text and parsed."""

    line: int
    json: bytes
    fields: dict[str, Any]
    has_lone_surrogate: bool = False  # then each is a question mark in `json` and `fields`


def read_json_rows(path: Path, on_malformed: Callable[[int, str], None] | None = None) -> Iterator[JsonRow]:
    """A malformed line refuses the file, as skipping it would shift every index, unless `on_malformed` takes it."""

    def refuse(line: int, cause: str) -> NoReturn:
        raise RefusedError(f"{path}, line {line}: {cause}") from None

    with open_text(path) as file:
        for line, text, in_array in _row_texts(file, refuse):
            try:
                fields, mended = _parse(text)
            except ValueError as error:
                (on_malformed or refuse)(line, str(error))
            else:
                yield JsonRow(line, to_json(fields) if in_array else mended.encode(), fields, mended is not text)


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
        cause = str(error).replace("at line 1 column", "at column").replace("at line", "at the row's own line")
        raise ValueError(f"not valid JSON: {cause}") from None
    if not isinstance(value, dict):
        raise ValueError(f"a row should be a JSON object, not a {type(value).__name__}")
    if text.count("{") + text.count("[") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    return value, text


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _row_texts(file: IO[str], refuse: _Refuse) -> Iterator[tuple[int, str, bool]]:
    """Each row's line and text, and whether it is an item of an array."""
    number, is_first = 0, True
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if is_first and (bracket := _ARRAY_START.match(line)):
            yield from _array_items(file, line[bracket.end() :], number, refuse)
            return
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            refuse(number, _TOO_LONG)
        if text := line.strip().lstrip("\ufeff"):  # files joined by `cat` keep their byte-order marks
            is_first = False
            yield number, text, False


def _array_items(file: IO[str], start: str, line: int, refuse: _Refuse) -> Iterator[tuple[int, str, bool]]:
    """ijson checks the array and tells where each item ends. The item's text is then parsed as a line's is."""
    parser = ijson.basic_parse_coro(events := ijson.sendable_list())
    parser.send(b"[")
    text, depth, first_line = "", 0, line
    try:
        for piece in _pieces(file, start):
            if depth <= 0:
                text, first_line = "", line
            text += piece
            if len(text) > MAX_ROW_CHARACTERS:
                refuse(first_line, _TOO_LONG)
            events.clear()
            # Between items, any blank will do. The line end makes ijson refuse a quote that is left open.
            checked = piece if depth > 0 or piece[0] == "{" else " ".join(piece.split()) + "\n"
            # ijson refuses these, which a row may hold: pandas' empty cells, and half of an emoji.
            parser.send(checked.replace("NaN", "0").replace("Infinity", "0").replace("\\u", "\\n").encode())
            for event, _ in events:
                depth += _NESTING.get(event, 0)
                if depth > MAX_NESTING:
                    refuse(first_line, _TOO_DEEP)
                if depth == 0:
                    yield first_line, _NOT_OBJECTS.get(event, text), True
            line += piece.endswith("\n")
        parser.close()
    except (SystemError, ArithmeticError):  # how ijson fails on thousands of digits
        refuse(line, "a number is too long")
    except ijson.JSONError as error:
        cause = os.fsdecode(error.args[0]).splitlines()[0].split(": ")[-1]  # bytes, if its excerpt cuts a character
        refuse(line, f"not valid JSON: {_IN_PLAIN_WORDS.get(cause, cause)}")


def _pieces(file: IO[str], text: str) -> Iterator[str]:
    """The array may be any size and all on one line. No piece is empty, which ijson would take for the end."""
    while len(text) <= 2 * MAX_ROW_CHARACTERS and (more := file.read(MAX_ROW_CHARACTERS)):
        *pieces, text = filter(None, _PIECE.findall(text + more))  # the last may go on
        yield from pieces
    yield from filter(None, _PIECE.findall(text))
