"""Tables on standard output. Their cells are text, never markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from avlm.console import printable

_WIDTH_IN_A_LOG = 200


def print_table(headings: Sequence[str], sections: Iterable[Sequence[Sequence[str]]]) -> None:
    """The first column names a line, and the others hold its figures."""
    figures = [Column(heading, justify="right", overflow="fold") for heading in headings[1:]]
    table = Table(
        Column(headings[0], overflow="fold"), *figures, box=box.HORIZONTALS, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for section in sections:
        for line in section:
            table.add_row(*map(printable, line))
        table.add_section()
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_LOG
    console.print(table)
