"""A cell's value as text, or as a list, whichever way the file stores it."""

import ast
import math
import re
import unicodedata
from typing import Any

from pydantic_core import from_json

from avlm.errors import RowError

_ERROR = re.compile(r"#(N/A|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR)!|NAME\?)")
_MEDIA_FILE = re.compile(
    r"""(?i)\.(mp4|m4v|mov|mkv|webm|avi|m?ts|mxf|mpe?g|gif|jpe?g|png|webp|wav|mp3|flac)['"\]]*\Z"""
)
_NO_BREAK_SPACES = str.maketrans("\xa0\u202f", "  ")  # they come unseen with pasted text, and tokenise otherwise
_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_LIST_OF_QUOTED = re.compile(rf"\[(?:\s*+(?:{_QUOTED})\s*+,?)*+\s*\]")  # Python's, or NumPy's, which has no commas


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def names_media(value: Any) -> bool:
    return _MEDIA_FILE.search(str(value)) is not None


def as_text(value: Any, header: str) -> str:
    if isinstance(value, str):
        text = value.strip()
        if text[:1] == "#" and _ERROR.fullmatch(text):
            raise RowError(f"`{header}` holds the spreadsheet's error {text}; mend its formula")
        return text if text.isascii() else unicodedata.normalize("NFC", text).translate(_NO_BREAK_SPACES)
    if is_blank(value):
        return ""
    if isinstance(value, list | dict):
        raise RowError(f"`{header}` should be text, not a {type(value).__name__}")
    return str(value).removesuffix(".0")  # pandas makes floats of a column with a blank


def as_list(text: str) -> list[Any] | None:
    """The list that a CSV file turned into this text, if it is one."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        return list(from_json(text))
    except ValueError:
        if not _LIST_OF_QUOTED.fullmatch(text):
            return None
    try:
        return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    except (SyntaxError, ValueError):
        return None
