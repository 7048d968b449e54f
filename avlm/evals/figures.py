"""How figures are spelt, in the terminal and on the page, and the terminal's tables."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table

from avlm.console import PlainConsole, printable

ABSENT = "-"
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def percent(fraction: float | None) -> str:
    return ABSENT if fraction is None else f"{100 * fraction:.1f}%"


def points(fraction: float) -> str:
    """A difference of two percentages. A tiny one keeps its sign, on which a finding may rest."""
    return f"{100 * round(fraction, 12) + 0:+.1f}"


def score(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.2f}"


def share(fraction: float | None) -> str:
    """A probability, or a score made of them."""
    return ABSENT if fraction is None else f"{fraction:.3f}"


def scope(*provenances: Mapping[str, Any], is_limited: bool = False) -> str:
    """The name of a table's line for the whole. `is_limited` says that only some of the predictions were scored."""
    rows = "sample" if is_limited or any(about["sample"] for about in provenances) else "all"
    return f"{rows} (partial)" if any(about["partial"] for about in provenances) else rows


def span(interval: Sequence[float] | None, spell: Callable[[float], str]) -> str:
    return ABSENT if interval is None else f"{spell(interval[0]).removesuffix('%')} to {spell(interval[1])}"


def list_runs(names: Sequence[str], limit: int = 5) -> str:
    """The first few and a count of the rest. Cells' names have commas of their own."""
    return "; ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def list_counts(counts: Mapping[str, int]) -> str:
    """The runs that have most of something. Empty if none has any."""
    return list_runs([f"{number:,} in {name}" for name, number in Counter(counts).most_common() if number])


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted, with numbers by their value."""
    return sorted(names, key=lambda name: (0, float(name), name) if _NUMBER.fullmatch(name) else (1, 0, name))


def print_line(text: str = "") -> None:
    console = PlainConsole()
    console.print(_fit_for(console, text))


def _fit_for(console: Console, text: str) -> str:
    """A job's output may be ASCII."""
    return printable(text).encode(console.encoding, "replace").decode(console.encoding)


def print_table(headings: Sequence[str], sections: Sequence[Sequence[Sequence[str]]]) -> None:
    """The first column names a line. Class names run to 60 letters, so one that doesn't fit goes above its figures."""
    console, page = PlainConsole(), Console(width=sys.maxsize, markup=False, emoji=False, color_system=None)

    def label(name: str) -> str:
        """On one line, since lines are paired with rows."""
        return _fit_for(console, name).replace("\n", " ")

    def lay_out(room: float) -> list[str]:
        table = Table.grid(Column(), *(Column(justify="right") for _ in headings[1:]), padding=(0, 2))
        for name, *figures in chain([headings], *sections):
            table.add_row(label(name) if cell_len(name) <= room else "", *figures)
        return ["".join(piece.text for piece in line).rstrip() for line in page.render_lines(table, pad=False)]

    room = console.width - max(map(cell_len, lay_out(0))) if console.is_terminal else sys.maxsize
    width, lines = max(map(cell_len, laid_out := lay_out(room))), iter(laid_out)
    for section in ([headings], *sections):
        for name, *_ in section:
            if cell_len(name) > room:
                console.print(label(name))
            if line := next(lines):
                console.print(line)
        console.print("-" * width, style="dim")
