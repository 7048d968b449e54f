"""A progress bar on a terminal, and a plain line now and then in a log."""

import time
from datetime import timedelta
from typing import Self

import rich.progress

from avlm.console import console, say

LOG_INTERVAL_SECONDS = 15


class Progress:
    def __init__(self, action: str, total: int, unit: str, done: int = 0) -> None:
        self._action, self._total, self._unit = action, total, unit
        self._done = self._done_before = done
        self._started = self._logged = time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(action),
            rich.progress.BarColumn(),
            self._Figures(self),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task(action, total=total, completed=done)

    class _Figures(rich.progress.ProgressColumn):
        def __init__(self, progress: "Progress") -> None:
            super().__init__()
            self._progress = progress

        def render(self, task: rich.progress.Task) -> str:
            return self._progress.figures()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def advance(self) -> None:
        self.show(self._done + 1)

    def show(self, done: int) -> None:
        self._done = done
        if not self._bar.disable:
            self._bar.update(self._task, completed=done)
        elif time.monotonic() - self._logged >= LOG_INTERVAL_SECONDS:
            self._logged = time.monotonic()
            say(f"{self._action}: {self.figures()}")

    def figures(self) -> str:
        text = f"{self._done:,}/{self._total:,} {self._unit}"
        if self._done == self._done_before:
            return text
        rate = (self._done - self._done_before) / (time.monotonic() - self._started)
        return f"{text}, {rate:,.1f} a second, {timedelta(seconds=round((self._total - self._done) / rate))} to go"
