"""Problems that would fail rows, grouped by their cause."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from avlm.data.dataset import Dataset
from avlm.errors import count

_FIGURE = re.compile(r"(?<![\w-])\d+(?:[,.]\d+)*\b")


class Problem(NamedTuple):
    """Rows that would fail together."""

    line: int  # of its first row in the data file
    rows: int
    clip: str | None
    cause: str

    def __str__(self) -> str:
        others = f" and {count(self.rows - 1, 'more row')}" if self.rows > 1 else ""
        return f"line {self.line}{others}" + (f": {self.clip}" if self.clip else "")


class Findings:
    """Problems, by their cause. Causes that differ only in their figures count as one."""

    def __init__(self) -> None:
        self.failing_rows = 0
        self._groups: dict[str, list[Problem]] = {}

    def add(self, line: int, cause: str, rows: int = 1, clip: str | None = None) -> None:
        cause = cause.removeprefix(f"{clip}: ")
        self._groups.setdefault(_FIGURE.sub("N", cause), []).append(Problem(line, rows, clip, cause))
        self.failing_rows += rows

    def add_rows(self, dataset: Dataset, indices: Sequence[int], cause: str, clip: str | None) -> None:
        self.add(dataset.line(indices[0]), cause, len(indices), clip)

    def lines(self, examples: int | None = None) -> Iterator[str]:
        """A heading for each cause, the commonest first, and its places below: all, or that many examples."""
        groups = [(sum(problem.rows for problem in group), general, group) for general, group in self._groups.items()]
        for rows, general, group in sorted(groups, key=lambda entry: -entry[0]):
            figures_differ = len({problem.cause for problem in group}) > 1
            yield f"{count(rows, 'row')}: {general if figures_differ else group[0].cause}"
            for problem in sorted(group, key=lambda problem: problem.line)[:examples]:
                yield f"  {problem} ({problem.cause})" if figures_differ else f"  {problem}"
            if examples is not None and len(group) > examples:
                yield f"  and {len(group) - examples:,} more"
