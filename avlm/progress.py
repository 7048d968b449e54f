"""A progress bar on a terminal, and a plain line now and then in a log."""

import time
from datetime import timedelta
from typing import Self

from rich import progress

from avlm.console import console, say

LOG_INTERVAL_SECONDS = 15


class Progress:
    """A display of how much of some work is done, with its rate and the time to go."""

    def __init__(self, action: str, total: int, unit: str, done: int = 0) -> None:
        self._action, self._total, self._unit = action, total, unit
        self._done = self._done_before = done
        self._part = ""
        self._started = self._logged = time.monotonic()
        columns = (
            progress.TextColumn(action),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[figures]}", markup=False),
        )
        in_log = not console.is_terminal
        self._bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=in_log)
        self._task = self._bar.add_task(action, total=total, completed=done, figures=self._figures())

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def advance(self) -> None:
        self.show(self._done + 1)

    def show(self, done: int, part: str = "") -> None:
        """`part` tells of the piece of the work that is in hand."""
        self._done, self._part = done, part and f"; {part}"
        if not self._bar.disable:
            self._bar.update(self._task, completed=done, figures=self._figures())
        elif time.monotonic() - self._logged >= LOG_INTERVAL_SECONDS:
            self._logged = time.monotonic()
            say(f"{self._action}: {self._figures()}")

    def _figures(self) -> str:
        text = f"{self._done:,}/{self._total:,} {self._unit}"
        if self._done == self._done_before:
            return text + self._part
        rate = (self._done - self._done_before) / (time.monotonic() - self._started)
        to_go = timedelta(seconds=round((self._total - self._done) / rate))
        return f"{text}, {rate:,.1f} a second, {to_go} to go{self._part}"
