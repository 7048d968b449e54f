"""The runs of a report. They are scored afresh, so the page can't inherit stale figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avlm.errors import RefusedError
from avlm.evals.choices.grading import Grade, grade_all
from avlm.evals.choices.results import summarise, truth_caveats
from avlm.evals.judge.saved import SavedVerdicts, read_saved
from avlm.evals.predictions import Predictions, caveats_of


@dataclass(frozen=True)
class Run:
    """One run of a report: its predictions, their scores and verdicts, and the caveats on them."""

    name: str
    predictions: Predictions
    grades: list[Grade]
    mcq: dict[str, Any]
    verdicts: SavedVerdicts
    caveats: list[str]

    @property
    def settings(self) -> dict[str, Any]:
        return self.predictions.info.settings if self.predictions.info else {}


def read_runs(folders: Sequence[Path], strict: bool) -> list[Run]:
    runs = []
    for name, folder in zip(_names(folders), folders, strict=True):
        predictions = Predictions.read(folder)
        grades, verdicts = grade_all(predictions, strict), read_saved(predictions)
        caveats = [*caveats_of(predictions), *truth_caveats(grades), *verdicts.caveats]
        runs.append(Run(name, predictions, grades, summarise(predictions, grades, strict), verdicts, caveats))
    return runs


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    paths = [folder.resolve() for folder in folders]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [str(Path(*path.parts[-depth:])) for path in paths]
        if len(set(names)) == len(names):
            return names
    raise RefusedError(f"{max(paths, key=paths.count)} is named twice")
