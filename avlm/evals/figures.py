"""How figures are spelt, in the terminal and on the page, and the terminal's tables."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table

from avlm.console import PlainConsole, printable

ABSENT = "-"
_RULES = box.Box("    \n    \n----\n    \n----\n    \n    \n    \n", ascii=True)  # a job's log may be ASCII


def percent(fraction: float | None) -> str:
    return ABSENT if fraction is None else f"{100 * fraction:.1f}%"


def points(fraction: float) -> str:
    """A difference of two percentages."""
    return f"{100 * fraction:+z.1f}"


def score(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.2f}"


def scope(*provenances: Mapping[str, Any], is_limited: bool = False) -> str:
    """The name of a table's line for the whole. `is_limited` says that only some of the predictions were scored."""
    rows = "sample" if is_limited or any(about["sample"] for about in provenances) else "all"
    return f"{rows} (partial)" if any(about["partial"] for about in provenances) else rows


def span(interval: Sequence[float] | None, spell: Callable[[float], str]) -> str:
    return ABSENT if interval is None else f"{spell(interval[0]).removesuffix('%')} to {spell(interval[1])}"


def print_table(headings: Sequence[str], sections: Sequence[Sequence[Sequence[str]]]) -> None:
    """The first column names a line. Class names run to 60 letters, so it alone gives way in a narrow terminal."""
    console = PlainConsole()
    if not console.is_terminal:
        console.width = sys.maxsize
    columns = [Column(heading, justify="right", no_wrap=True) for heading in headings[1:]]
    table = Table(Column(headings[0], overflow="fold"), *columns, box=_RULES, show_edge=False, padding=(0, 1, 0, 0))
    for section in sections:
        for name, *figures in section:
            table.add_row(printable(name).encode(console.encoding, "replace").decode(console.encoding), *figures)
        table.add_section()
    console.print(table, "", sep="\n", soft_wrap=False)
