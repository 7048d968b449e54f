from pathlib import Path
from typing import Annotated

import typer

from avlm.cli.score import FOLDER_VARIABLE
from avlm.console import say


def merge(
    folder: Annotated[Path, typer.Argument(help="The folder of a run or a sweep.", envvar=FOLDER_VARIABLE)],
    csv: Annotated[
        bool, typer.Option("--csv", help="Also write predictions.csv: the answers beside the input's columns.")
    ] = False,
) -> None:
    """Write predictions from the rows that are done. While some are left, the files are predictions.partial.*."""
    from avlm.runs.info import RUN_INFO
    from avlm.runs.sweep import SweepInfo

    if not (sweep := SweepInfo.find(folder)):
        _merge_run(folder, "", csv)
        return
    for cell in sweep.cells:
        if (folder / cell.name / RUN_INFO).exists():
            _merge_run(folder / cell.name, f"{cell.name}: ", csv)
        else:
            say(f"{cell.name}: not started")


def _merge_run(folder: Path, label: str, csv: bool) -> None:
    from avlm.runs.info import RunInfo
    from avlm.runs.journal import JournalIndex, RowState
    from avlm.runs.merge import publish_predictions

    rows = RunInfo.read(folder).rows
    index = JournalIndex(folder, rows)
    path = publish_predictions(index, folder)
    counts = index.counts()
    label += "partial: " if counts[RowState.LEFT] else ""
    say(f"{label}{rows - counts[RowState.LEFT]:,} of {rows:,} rows, {counts[RowState.FAILED]:,} of them failed")
    if csv:
        from avlm.evals.answer_sheet import write_answer_sheet

        path = write_answer_sheet(index, path.with_suffix(".csv"))
    typer.echo(path)
