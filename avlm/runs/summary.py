"""How a run ended, and where its time went."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from avlm.errors import ExitStatus

_COUNTS = ("rows", "answered", "failed", "truncated")


class Phases:
    """A stopwatch that adds up the seconds of each phase of an attempt."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def add(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0) + seconds

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        self.add(phase, 0)  # phases are listed in the order in which they begin
        started = time.monotonic()
        try:
            yield
        finally:
            self.add(phase, time.monotonic() - started)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A finished run's figures, and the path of its predictions. A sweep's are the totals of its cells."""

    predictions: Path  # predictions.jsonl, in the run folder; of a sweep, its folder
    rows: int
    answered: int
    failed: int
    truncated: int  # answers cut at max_new_tokens
    rows_per_second: float  # of this attempt, from the first clip to the merged files
    seconds: dict[str, float]  # by phase, on rank 0
    clips_decoded_on_gpu: int = 0  # in this attempt, on rank 0; not told for a sweep's cells
    cells: dict[str, "Summary"] = field(default_factory=dict)  # a sweep's finished ones, by name
    failed_cells: dict[str, str] = field(default_factory=dict)  # its others, each with the cause

    @classmethod
    def of_cells(
        cls, folder: Path, cells: dict[str, "Summary"], failed_cells: dict[str, str], rate: float, phases: Phases
    ) -> "Summary":
        totals = {name: sum(getattr(cell, name) for cell in cells.values()) for name in _COUNTS}
        seconds = dict(phases.seconds)
        return cls(
            predictions=folder, rows_per_second=rate, seconds=seconds, cells=cells, failed_cells=failed_cells, **totals
        )

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.FAILED_ROWS if self.failed or self.failed_cells else ExitStatus.DONE
