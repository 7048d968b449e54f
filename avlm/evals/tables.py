"""Tables on standard output. Their cells are text, never markup."""

import sys
from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from avlm.console import PlainConsole, printable

_RULES = box.Box("    \n    \n----\n    \n----\n    \n    \n    \n", ascii=True)  # a job's log may be ASCII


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
