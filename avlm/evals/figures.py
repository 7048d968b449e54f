"""How figures are spelt, in the terminal and on the page."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

ABSENT = "-"


def percent(fraction: float | None) -> str:
    return ABSENT if fraction is None else f"{100 * fraction:.1f}%"


def points(fraction: float) -> str:
    """A difference of two percentages."""
    return f"{100 * fraction:+z.1f}"


def score(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.2f}"


def scope(*provenances: Mapping[str, Any], is_limited: bool = False) -> str:
    """The name of a table's line for the whole. `is_limited` says that only some of the predictions were scored."""
    rows = "sample" if is_limited or any(about["sample"] for about in provenances) else "all"
    return f"{rows} (partial)" if any(about["partial"] for about in provenances) else rows


def span(interval: Sequence[float] | None, spell: Callable[[float], str]) -> str:
    return ABSENT if interval is None else f"{spell(interval[0]).removesuffix('%')} to {spell(interval[1])}"
