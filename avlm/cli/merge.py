from pathlib import Path
from typing import Annotated

import typer

from avlm.console import say


def merge(folder: Annotated[Path, typer.Argument(help="A run folder.")]) -> None:
    """Write predictions from the rows that are done. While some are left, the files are predictions.partial.*."""
    from avlm.runs.info import RunInfo
    from avlm.runs.journal import JournalIndex, RowState
    from avlm.runs.merge import publish_predictions

    rows = RunInfo.read(folder).rows
    index = JournalIndex(folder, rows)
    path = publish_predictions(index, folder)
    counts = index.counts()
    partial = "partial: " if counts[RowState.LEFT] else ""
    say(f"{partial}{rows - counts[RowState.LEFT]:,} of {rows:,} rows, {counts[RowState.FAILED]:,} of them failed")
    typer.echo(path)
