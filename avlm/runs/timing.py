"""Seconds spent in each phase of an attempt."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Phases:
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
