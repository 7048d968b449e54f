"""How a run ended, and where its time went."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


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
    """A finished run's figures, and the path of its predictions."""

    predictions: Path  # predictions.jsonl, in the run folder
    rows: int
    answered: int
    failed: int
    truncated: int  # answers cut at max_new_tokens
    rows_per_second: float  # of this attempt, from the first clip to the merged files
    seconds: dict[str, float]  # by phase, on rank 0
