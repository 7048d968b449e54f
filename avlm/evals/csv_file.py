"""Writes CSV for a spreadsheet, which takes any cell, quoted or not, as if it had been typed."""

import codecs
import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from avlm.runs.files import publish, writing_to

MAX_CELL = 32_000  # Excel spills a cell of over 32,767 UTF-16 units into the next line
_FORMULA = re.compile(r"\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r]")
# From 12 digits on, Excel shows 1.23E+11, and saves that.
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,10})(?:\.0|\.[0-9]*[1-9])?")
_LONGEST_NUMBER = 16  # a spreadsheet keeps 15 digits
_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?|"
    "nov(?:ember)?|dec(?:ember)?"
)
# What may be read as a number, date, time, fraction, percentage or price: digits, with no words but those of a date.
_SIGN = r'[^\w\[\]{}"#&*;<=>?!|~]'
_LIKE_A_VALUE = re.compile(rf"(?=\D*\d)(?:\d(?: ?[ap]m| [ap])\b|\d[et](?=[-+\d])|\d|{_SIGN}|{_MONTH})*+", re.IGNORECASE)
_LIKE_A_CONSTANT = re.compile(r"\s*(?:(?!TRUE\Z|FALSE\Z)(?i:true|false)|#[A-Za-z/0]+[!?]?)\s*")


def write_csv(path: Path, lines: Iterable[Iterable[Any]], encoding: str = "utf-8-sig") -> Path:
    """A line at a time. Without the mark that `utf-8-sig` writes, Excel doesn't read UTF-8."""
    with writing_to(path), publish(path) as file:
        text = codecs.getwriter(encoding)(file, "replace")
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(map(_cell, line) for line in lines)
    return path


def _cell(value: Any) -> Any:
    """A text that a spreadsheet would run, or show as something else, gets a leading apostrophe."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list | dict):
        return _cell(json.dumps(value, ensure_ascii=False))
    if isinstance(value, int) and not _PLAIN_NUMBER.fullmatch(str(value)):
        return f"'{value}"
    if not isinstance(value, str):
        return value
    text = _shortened(value.replace("\0", "\ufffd"))
    if _PLAIN_NUMBER.fullmatch(text) and len(text) <= _LONGEST_NUMBER:
        return text
    is_at_risk = _FORMULA.match(text) or _LIKE_A_VALUE.fullmatch(text) or _LIKE_A_CONSTANT.fullmatch(text)
    return f"'{text}" if is_at_risk else text


def _shortened(text: str) -> str:
    if len(text) <= MAX_CELL // 2:
        return text
    kept = text.encode("utf-16-le", "replace")[: 2 * MAX_CELL].decode("utf-16-le", "ignore")
    return text if len(kept) == len(text) else f"{kept} [{len(text) - len(kept):,} characters left out]"
