"""CSV and TSV files as spreadsheets save them, and plain text with a question on each line."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from avlm.data.flat.choices import LABEL
from avlm.data.flat.normaliser import Normaliser
from avlm.data.readers.grid import ROWS_SEARCHED, Line, find_header, no_header, read_grid
from avlm.data.readers.record import TOO_LONG, Record
from avlm.errors import RefusedError
from avlm.limits import MAX_ROW_CHARACTERS
from avlm.text_files import open_text

_SEPARATORS = "\t;,|"  # a tab first, so that a file of one column keeps its commas
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*\Z', re.IGNORECASE)
_HEADING = re.compile(r"\W*questions?\W*", re.IGNORECASE)
_ANSWER_LINE = re.compile(r"answer\s*:\s*", re.IGNORECASE)
_HEADER_CHARACTERS = 1 << 14  # that are searched for known names


def read_delimited(path: Path, normaliser: Normaliser) -> Iterator[Record]:
    """The separator is the one with which the header has the most known columns."""
    with open_text(path) as file:
        start = _start(file)
    stated = _SEPARATOR_LINE.match(start[0][1]) if start else None
    csv.field_size_limit(MAX_ROW_CHARACTERS + 1)
    tops = {
        separator: [line for number, text in start if (line := _line(number, _split(text, separator)))]
        for separator in (stated[1] if stated else _SEPARATORS)
    }
    headers = {separator: found for separator, top in tops.items() if (found := find_header(top, normaliser))}
    has_tabs = any("\t" in text.strip() for _, text in start)
    has_columns = has_tabs or any(len(tops[mark][header.place].cells) > 1 for mark, header in headers.items())
    if ".txt" in path.name.lower() and not has_columns and not normaliser.named:
        yield from _read_questions(path)
        return
    if not headers:
        raise no_header(path, max(tops.values(), key=lambda top: sum(len(line.cells) for line in top)), normaliser)
    separator = max(headers, key=lambda separator: headers[separator].known)
    with open_text(path) as file:
        lines = _lines(path, file, separator, tops[separator][headers[separator].place].number)
        yield from read_grid(str(path), next(lines), lines, normaliser, separator)


def _texts(file: IO[str]) -> Iterator[str]:
    """Its lines. One that is too long comes in pieces, and is never held whole."""
    return iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")


def _start(file: IO[str]) -> list[tuple[int, str]]:
    lines = enumerate(_texts(file), 1)
    filled = ((number, text[:_HEADER_CHARACTERS]) for number, text in lines if text.strip(f" \n{_SEPARATORS}"))
    return list(islice(filled, ROWS_SEARCHED))


def _split(text: str, separator: str) -> list[str]:
    return next(csv.reader([text], delimiter=separator, skipinitialspace=True))


def _line(number: int, cells: list[str]) -> Line | None:
    cells = [cell.strip() for cell in cells]
    if cells:
        cells[0] = cells[0].lstrip("\ufeff")  # files joined by `cat` keep their byte-order marks
    return Line(number, cells) if any(cells) else None


def _lines(path: Path, file: IO[str], separator: str, first: int) -> Iterator[Line]:
    """From line `first`, since a title may hold any quotes. Each has the number of the line on which it begins."""
    number, size = first, 0

    def texts() -> Iterator[str]:
        nonlocal size
        for text in islice(_texts(file), first - 1, None):
            if (size := size + len(text)) > MAX_ROW_CHARACTERS:
                raise RefusedError(f"{path}, line {number}: {TOO_LONG}; is a quote left open?")
            yield text

    reader = csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if line := _line(number, cells):
                yield line
            number, size = first + reader.line_num, 0
    except csv.Error:
        raise RefusedError(
            f"{path}, line {number}: a cell begins with a quote and doesn't end with one. "
            "Put quotes around the whole cell, and double those within it"
        ) from None


def _read_questions(path: Path) -> Iterator[Record]:
    """Lines such as `(A) Near` and `Answer: A` belong to the question above them."""
    first, fields = 0, dict[str, str]()
    with open_text(path) as file:
        for number, line in enumerate(_texts(file), 1):
            if len(line) + len(fields.get("question", "")) > MAX_ROW_CHARACTERS:
                raise RefusedError(f"{path}, line {number}: {TOO_LONG}")
            if not (text := line.strip()) or _HEADING.fullmatch(text):
                continue
            if fields and _is_next_option(text, fields["question"]):
                fields["question"] += f"\n{text}"
            elif fields and (answer := _ANSWER_LINE.match(text)):
                fields["answer"] = text[answer.end() :]
            else:
                if fields:
                    yield Record.of(first, fields)
                first, fields = number, {"question": text}
    if fields:
        yield Record.of(first, fields)


def _is_next_option(text: str, question: str) -> bool:
    label = LABEL.match(text)
    return label is not None and ord((label[1] or label[2]).upper()) - ord("A") == question.count("\n")
