"""CSV and TSV files as spreadsheets save them, and plain text with a question on each line."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from avlm.data.flat.choices import LABEL
from avlm.data.flat.headers import TIMES
from avlm.data.flat.normaliser import Normaliser
from avlm.data.readers.grid import ROWS_SEARCHED, Line, find_header, no_header, read_grid
from avlm.data.readers.record import TOO_LONG, Record
from avlm.errors import RefusedError
from avlm.limits import MAX_ROW_CHARACTERS
from avlm.text_files import open_text

_SEPARATORS = "\t;,|"  # a tab first, so that a file of one column keeps its commas
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*\Z', re.IGNORECASE)
_HEADER_CHARACTERS = 1 << 14  # that are searched for known names
_THREE_DIGITS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")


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
    if not headers:
        if ".txt" not in path.name.lower() or normaliser.named or any("\t" in text.strip() for _, text in start):
            widest = max(tops.values(), key=lambda top: sum(len(line.cells) for line in top))
            raise no_header(path, widest, normaliser)
        yield from _read_questions(path)
        return
    separator = max(headers, key=lambda separator: headers[separator].known)
    with open_text(path) as file:
        lines = _lines(path, file, separator, tops[separator][headers[separator].place].number)
        records = read_grid(str(path), next(lines), lines, normaliser, may_overflow=False)
        yield from _with_decimal_commas(path, records, normaliser) if separator == ";" else records


def _start(file: IO[str]) -> list[tuple[int, str]]:
    lines = enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1)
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
        for text in islice(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), first - 1, None):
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


def _with_decimal_commas(path: Path, records: Iterable[Record], normaliser: Normaliser) -> Iterator[Record]:
    """Semicolons come from where a comma marks decimals, so 1,250 is no thousand there. But 1.250 may be one."""
    has_commas, grouped = False, None
    for record in records:
        roles = normaliser.roles(tuple(record.fields))
        for header in (header for role in TIMES for header in roles.headers.get(role, ())):
            time = record.fields[header]
            has_commas |= "," in time
            if (match := _THREE_DIGITS.fullmatch(time)) and match[1] == ",":
                record = Record.of(record.line, record.fields | {header: time.replace(",", ".")}, record.problem)
            elif match:
                grouped = f"line {record.line}: the point in the time {time}"
        if has_commas and grouped:
            raise RefusedError(f"{path}, {grouped} may mark thousands, as others have decimal commas; write it without")
        yield record


def _read_questions(path: Path) -> Iterator[Record]:
    """A line such as `(A) Near` belongs to the question above it."""
    first, question = 0, ""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) + len(question) > MAX_ROW_CHARACTERS:
                raise RefusedError(f"{path}, line {number}: {TOO_LONG}")
            if not (text := line.strip()):
                continue
            if question and _is_next_option(text, question):
                question += f"\n{text}"
                continue
            if question:
                yield Record.of(first, {"question": question})
            first, question = number, text
    if question:
        yield Record.of(first, {"question": question})


def _is_next_option(text: str, question: str) -> bool:
    label = LABEL.match(text)
    return label is not None and ord((label[1] or label[2]).upper()) - ord("A") == question.count("\n")
