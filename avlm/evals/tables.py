"""Tables on standard output. Their cells are text, never markup."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from avlm.console import PlainConsole, printable

_Line = Sequence[str]


def print_table(headings: _Line, sections: Sequence[Sequence[_Line]]) -> None:
    """The first column names a line. Class names run to 60 letters, so one that doesn't fit goes above its figures."""
    console = PlainConsole()
    lines = [headings, *(line for section in sections for line in section)]
    widths = [max(cell_len(line[column]) for line in lines if column < len(line)) for column in range(len(headings))]
    figures_width = sum(width + 2 for width in widths[1:])
    name_width = max(0, min(widths[0], console.width - figures_width)) if console.is_terminal else widths[0]
    for section in ([headings], *sections):
        for name, *figures in section:
            label = printable(name).encode(console.encoding, "replace").decode(console.encoding)  # a job's may be ASCII
            if cell_len(label) > name_width:
                console.print(label)
                label = ""
            cells = "".join(text.rjust(width + 2) for text, width in zip(figures, widths[1:], strict=False))
            if text := (set_cell_size(label, name_width) + cells).rstrip():
                console.print(text)
        console.print("-" * (name_width + figures_width), style="dim")
