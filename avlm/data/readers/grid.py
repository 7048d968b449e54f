"""Records from rows of cells, as a CSV file or a sheet has them: a header somewhere near the top, and rows below."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avlm.console import warn
from avlm.data.flat.cells import names_media
from avlm.data.flat.headers import TIMES, Roles, twice
from avlm.data.flat.normaliser import Normaliser
from avlm.data.readers.record import TOO_LONG, Record
from avlm.errors import RefusedError, list_names
from avlm.limits import MAX_COLUMNS, MAX_ROW_CHARACTERS

ROWS_SEARCHED = 50  # for the header, not counting empty ones
_LONGEST_HEADER = 200
_SLIPPED = "the row has more cells than the header; put quotes around a text that holds the separator"
_THREE_DIGITS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL_COMMA = re.compile(r",\d\d?\Z")


class Doubt(NamedTuple):
    """A cell that may not be what was typed. It fails its row if its column has one of `roles`."""

    text: str
    why: str
    roles: tuple[str, ...]


class Line(NamedTuple):
    """A row of cells that is not empty. Texts are stripped, and a blank is the empty one."""

    number: int
    cells: list[Any]


class Header(NamedTuple):
    """Where the header is among a table's first lines, and how many of its cells have a role."""

    place: int
    known: int


def find_header(lines: Sequence[Line], normaliser: Normaliser) -> Header | None:
    """The first line with a question and another role, or else a question alone. A header of two rows is its lower."""
    best = None
    for place, line in enumerate(lines):
        roles = roles_in(line, normaliser)
        known = sum(map(len, roles.headers.values()))
        if best and best.known > 1 and place > best.place + 1:
            break
        if "question" in roles.headers and (not best or known > best.known or best == (place - 1, known)):
            best = Header(place, known)
    return best


def roles_in(line: Line, normaliser: Normaliser) -> Roles:
    names = _names([cell for cell in line.cells[:MAX_COLUMNS] if 0 < len(str(cell)) <= _LONGEST_HEADER])
    return normaliser.roles(tuple(names))


def no_header(where: Path, lines: Sequence[Line], normaliser: Normaliser) -> RefusedError:
    if not lines:
        return RefusedError(f"{where} holds no rows")
    likeliest = max(lines, key=lambda line: sum(cell != "" for cell in line.cells))
    found = list_names([f"`{cell!s:.40}`" for cell in likeliest.cells if cell != ""], 12)
    return RefusedError(
        f"{where} has no header with a column `{(normaliser.named.get('question') or ['question'])[0]}`; line "
        f'{likeliest.number} has {found}. Say which is which, as in columns: "video=Clip,question=Text"'
    )


def read_grid(
    where: str, header: Line, lines: Iterable[Line], normaliser: Normaliser, separator: str | None = None
) -> Iterator[Record]:
    """A sheet has no `separator`. There, a cell to the right of the header is a note, and can't have slipped."""
    names = _names(header.cells)
    roles = normaliser.roles(tuple(names))
    _require_roles_once(f"{where}, line {header.number}", header, roles, normaliser)
    titled = [(place, name) for place, name in enumerate(names) if header.cells[place] != ""]
    untitled = [place for place, cell in enumerate(header.cells) if cell == ""]
    asking = roles.headers["question"][0]
    spellings = {asking, asking.lower(), asking.title(), asking.upper()}
    decimals, has_fitted, notes = _Decimals(where, roles, separator), False, []
    for number, cells in lines:
        if cells == header.cells:  # files joined by `cat`, or a header repeated for each page
            continue
        if not spellings.isdisjoint(cells) and len(roles_in(Line(number, cells), normaliser).headers) > 1:
            raise RefusedError(f"{where}, line {number}: a second header, unlike the first; make the tables one")
        if len(cells) > MAX_COLUMNS:
            raise RefusedError(f"{where}, line {number}: a row may have at most {MAX_COLUMNS:,} columns")
        if sum(len(cell) for cell in cells if type(cell) is str) > MAX_ROW_CHARACTERS:
            raise RefusedError(f"{where}, line {number}: {TOO_LONG}")
        # Some programs end every row with a separator. One row's extra blank may have been pushed there.
        has_slipped = separator and len(cells) > len(names) and (has_fitted or any(cells[len(names) :]))
        has_fitted |= len(cells) == len(names)
        cells += [""] * (len(names) - len(cells))
        fields, problem = {name: cells[place] for place, name in titled}, _SLIPPED if has_slipped else None
        for place in (*untitled, *range(len(names), len(cells))):
            if cells[place] != "":
                fields[_untitled(place)] = cells[place]
        for name in [name for name, cell in fields.items() if type(cell) is Doubt]:
            fields[name], why, matters_to = fields[name]
            if roles.of(name).intersection(matters_to):
                problem = problem or f"`{name}` {why}"
        if not problem and _is_a_note(fields, roles):
            notes.append(str(number))
            continue
        decimals.settle(number, fields)
        yield Record.of(number, fields, problem)
    if notes:
        warn(f"{where}: rows with no question, answer or clip, such as totals, are left out: line {list_names(notes)}")


def _is_a_note(fields: dict[str, Any], roles: Roles) -> bool:
    """A total, or units under the header. A row that lacks only its question fails instead."""
    said = (fields[header] for role in ("question", "options", "answer") for header in roles.headers.get(role, ()))
    return all(cell == "" for cell in said) and not any(map(names_media, fields.values()))


class _Decimals:
    """Semicolons come from where a comma marks decimals, so 1,250 is no thousand there. But 1.250 may be one."""

    def __init__(self, where: str, roles: Roles, separator: str | None) -> None:
        self._where, self._has_semicolons = where, separator == ";"
        self._headers = [header for role in TIMES for header in roles.headers.get(role, ())]
        self._has_commas, self._doubt = False, ""

    def settle(self, number: int, fields: dict[str, Any]) -> None:
        for header in self._headers:
            if not isinstance(time := fields[header], str):
                continue
            grouped = _THREE_DIGITS.fullmatch(time)
            if grouped and grouped[1] == ".":
                self._doubt = f"{self._where}, line {number}: the point in the time {time} may mark thousands"
            elif grouped and self._has_semicolons:
                fields[header], self._has_commas = time.replace(",", "."), True
            elif _DECIMAL_COMMA.search(time):
                self._has_commas = True
        if self._has_commas and self._doubt:
            raise RefusedError(f"{self._doubt}, as other times have decimal commas; write all in one way, without it")


def _texts(cells: Sequence[Any]) -> list[str]:
    return [" ".join(str(cell.text if type(cell) is Doubt else cell).split()) for cell in cells]


def _untitled(place: int) -> str:
    return f"column {place + 1}"


def _names(cells: Sequence[Any]) -> list[str]:
    """A second `notes` is `notes (copy 2)`."""
    seen, names = Counter[str](), []
    for place, text in enumerate(_texts(cells)):
        seen[text] += 1
        names.append(_untitled(place) if not text else text if seen[text] == 1 else f"{text} (copy {seen[text]})")
    return names


def _require_roles_once(where: str, header: Line, roles: Roles, normaliser: Normaliser) -> None:
    if len(header.cells) > MAX_COLUMNS:
        raise RefusedError(f"{where}: a row may have at most {MAX_COLUMNS:,} columns")
    if roles.clash:
        raise RefusedError(f"{where}: {roles.clash}")
    for text, name in zip(_texts(header.cells), _names(header.cells), strict=True):
        if text and name != text and (own := roles.of(text) - normaliser.named.keys()):
            raise RefusedError(f"{where}: {twice(min(own), [text, name])}")
