"""Applies a command to each cell of a sweep."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from avlm.console import say, warn
from avlm.errors import RefusedError, RunError
from avlm.evals.figures import list_runs, print_line
from avlm.runs.info import RUN_INFO
from avlm.runs.merge import PARTIAL_PREDICTIONS, PREDICTIONS
from avlm.runs.sweep import Cell, SweepInfo

_Result = TypeVar("_Result")


def why_no_predictions(folder: Path, cell: Cell | None) -> str | None:
    """None if the cell has some, whole or partial."""
    if any((folder / name).exists() for name in (PREDICTIONS, PARTIAL_PREDICTIONS)):
        return None
    if cell and cell.error:
        return f"given up: {cell.error}"
    return "unfinished; `avlm merge` writes the rows that are done" if (folder / RUN_INFO).exists() else "not started"


def earlier_predictions_caveat(cell: Cell) -> str:
    return f"the predictions are from before the sweep gave the cell up: {cell.error}"


def for_each_run(
    folder: Path, command: Callable[[Path], _Result], fatal: tuple[type[RunError], ...] = ()
) -> list[_Result]:
    """`folder` is a run's or a sweep's."""
    sweep = SweepInfo.find(folder)
    return for_each_cell(folder, sweep, command, fatal) if sweep else [command(folder)]


def for_each_cell(
    folder: Path, sweep: SweepInfo, command: Callable[[Path], _Result], fatal: tuple[type[RunError], ...] = ()
) -> list[_Result]:
    """Only a `fatal` error stops the other cells. The rest are raised at the end, as one with the gravest's status."""
    results, errors = [], dict[str, RunError]()
    for number, cell in enumerate(sweep.cells, start=1):
        print_line(f"\ncell {number} of {len(sweep.cells)}: {cell.name}")
        try:
            results.append(_apply(command, folder / cell.name, cell))
        except fatal:
            raise
        except RunError as error:
            say(f"error: {cell.name}: {error}", style="red")
            errors[cell.name] = error
    if errors:
        gravest = min(errors.values(), key=lambda error: error.status)
        raise type(gravest)(f"{len(errors)} of {len(sweep.cells)} cells were not scored: {list_runs(list(errors))}")
    return results


def _apply(command: Callable[[Path], _Result], folder: Path, cell: Cell) -> _Result:
    try:
        if reason := why_no_predictions(folder, cell):
            raise RefusedError(reason)
        if cell.error:
            warn(earlier_predictions_caveat(cell))
        return command(folder)
    except PermissionError as error:
        raise RefusedError(f"{error.filename}: {error.strerror}") from None
