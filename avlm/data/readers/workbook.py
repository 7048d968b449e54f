"""An xlsx workbook's rows, with each cell as its sheet shows it."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import date, datetime, time, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.parsers import expat

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries
from openpyxl.utils.escape import unescape

from avlm.config.columns import LABELS, ROLES
from avlm.console import warn
from avlm.data.flat.headers import TIMES
from avlm.data.flat.normaliser import Normaliser
from avlm.data.readers.grid import ROWS_SEARCHED, Doubt, Line, find_header, no_header, read_grid, roles_in
from avlm.data.readers.record import Record
from avlm.errors import RefusedError, describe
from avlm.limits import MAX_SHEET_ROWS, MAX_WORKBOOK_BYTES, MAX_ZIP_RATIO, SMALL_BYTES

_UNCOMPUTED = Doubt(
    "",
    "is a formula whose value was never saved; open the file in a spreadsheet program and save it",
    (*(role for role in ROLES if role not in LABELS), "class", "evaluation_type"),
)
_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^\]hms]*\]|\[\$[^\]]*\]')  # of a number format


def read_workbook(path: Path, normaliser: Normaliser) -> Iterator[Record]:
    """All visible sheets that have a header. If there are several, a column `sheet` tells them apart."""
    try:
        # By a file object, as openpyxl refuses a name that it doesn't know. It warns of styles that it would not save.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            _require_no_bomb(path)
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
                yield from _read_sheets(path, book, normaliser)
    except RefusedError:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged part causes
        raise RefusedError(
            f"{path} is damaged or no xlsx workbook ({describe(error)}); save it as xlsx or CSV"
        ) from None


def _require_no_bomb(path: Path) -> None:
    """zipfile gives no more of a part than its stated size."""
    with zipfile.ZipFile(path) as archive:
        size = sum(part.file_size for part in archive.infolist())
    if size > (limit := min(MAX_WORKBOOK_BYTES, max(SMALL_BYTES // 4, MAX_ZIP_RATIO * path.stat().st_size))):
        raise RefusedError(f"{path} unzips to {size:,} bytes, and one of its size may to {limit:,}; save it as CSV")


def _read_sheets(path: Path, book: Any, normaliser: Normaliser) -> Iterator[Record]:
    tables, tops = {}, []
    for sheet in book.worksheets:
        lines = _lines(path, sheet)
        tops += (top := list(islice(lines, ROWS_SEARCHED)))
        header = find_header(top, normaliser)
        if header and sheet.sheet_state == "visible":
            tables[sheet.title] = top[header.place], chain(top[header.place + 1 :], lines), header.known
        elif header:
            warn(f"{path}: the sheet {sheet.title} is left out, since it is hidden")
        elif any(len(roles_in(line, normaliser).headers) > 1 for line in top):
            warn(f"{path}: the sheet {sheet.title} is left out, since it has no column `question`")
    if not tables:
        raise no_header(path, tops, normaliser)
    if any(known > 1 for *_, known in tables.values()):
        for title in [title for title, (*_, known) in tables.items() if known == 1]:
            del tables[title]  # a list for a drop-down menu, or notes on the columns
            warn(f"{path}: the sheet {title} is left out, since it has none of the columns beside `question`")
    for title, (first, rest, _) in tables.items():
        for record in read_grid(f"{path}, sheet {title}", first, rest, normaliser):
            yield (
                Record.of(record.line, {"sheet": title} | record.fields, record.problem) if len(tables) > 1 else record
            )


def _lines(path: Path, sheet: Any) -> Iterator[Line]:
    """A cell that is merged down counts in each of its rows."""
    marks = _Marks(sheet)
    carried: dict[int, tuple[int, Any]] = {}  # by column: the last row, and the value
    sheet.reset_dimensions()  # some programs state too few rows
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_SHEET_ROWS:
            raise RefusedError(f"{path}, sheet {sheet.title}: a sheet may have at most {MAX_SHEET_ROWS:,} rows")
        shown = {place: _shown(cell) for place, cell in enumerate(row) if cell.value is not None}
        shown |= dict.fromkeys(marks.uncomputed.get(number, ()), _UNCOMPUTED)
        if shown := {place: value for place, value in shown.items() if value != ""}:
            carried = {place: merge for place, merge in carried.items() if merge[0] >= number}
            shown |= {place: value for place, (_, value) in carried.items()}
            carried |= {place: (last, shown[place]) for place, last in marks.merged.get(number, ()) if place in shown}
            yield Line(number, [shown.get(place, "") for place in range(max(shown) + 1)])


class _Marks:
    """What openpyxl's streaming reader doesn't tell: merged cells, and formulas without a value. Both are by row."""

    def __init__(self, sheet: Any) -> None:
        self.merged: dict[int, list[tuple[int, int]]] = {}  # the column from 0, and the last row
        self.uncomputed: dict[int, list[int]] = {}
        self._cell: dict[str, str] = {}
        self._lacks_value = False
        self._parser = expat.ParserCreate(namespace_separator=" ")
        self._parser.StartElementHandler = self._start
        with sheet._get_source() as source:
            self._parser.ParseFile(source)
        self._end_cell()

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(" ")[2]
        self._parser.CharacterDataHandler = self._has_value if tag in ("v", "t") else None
        if tag == "c":
            self._end_cell()
            self._cell = attributes
        elif tag == "f" and "spreadsheetml/2009" not in name and "excel/2006" not in name:  # not a validation's
            self._lacks_value = True
        elif tag == "v" and self._cell.get("t") == "str":  # a formula may give an empty text
            self._lacks_value = False
        elif tag == "mergeCell":
            column, first, _, last = range_boundaries(attributes["ref"])
            self.merged.setdefault(first, []).append((column - 1, last))

    def _has_value(self, text: str) -> None:
        self._lacks_value &= not text.strip()

    def _end_cell(self) -> None:
        if self._lacks_value and "r" in self._cell:
            row, column = coordinate_to_tuple(self._cell["r"])
            self.uncomputed.setdefault(row, []).append(column - 1)
        self._lacks_value = False


def _shown(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(value).upper()
    form = _LITERALS.sub("", cell.number_format.lower())
    if isinstance(value, time | timedelta):
        return _clock(value, form)
    if isinstance(value, date):
        text = value.isoformat(" ").removesuffix(" 00:00:00") if isinstance(value, datetime) else value.isoformat()
        why = "was made a date, as a score such as 6-4 is; format the column as text, and type it again"
        return text if "y" in form and "d" in form else Doubt(text, why, ("question", "options", "answer"))
    if "%" in form:
        return f"{value * 100:.15g}%"
    if isinstance(value, float):
        value = float(f"{value:.15g}")  # a spreadsheet's own precision, in which 0.1 + 0.2 is 0.3
        value = int(value) if value.is_integer() else value
    return f"{value:0{len(form)}}" if isinstance(value, int) and re.fullmatch("00+", form) else value


def _clock(value: time | timedelta, form: str) -> str | Doubt:
    span = value if isinstance(value, timedelta) else datetime.combine(date.min, value) - datetime.min
    minutes, milliseconds = divmod(round(abs(span).total_seconds() * 1000), 60_000)
    text = f"{'-' if span < timedelta() else ''}{minutes // 60}:{minutes % 60:02}"
    if "s" in form or milliseconds:
        return f"{text}:{milliseconds / 1000:06.3f}".rstrip("0").rstrip(".")
    if not minutes:
        return text
    why = f"is {text}, which the sheet took for hours and minutes; type it as h:mm:ss, and format it so"
    return Doubt(text, why, TIMES)
