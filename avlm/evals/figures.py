"""How figures are spelt, in the terminal and on the page."""

from collections.abc import Callable, Sequence

ABSENT = "-"


def percent(fraction: float | None) -> str:
    return ABSENT if fraction is None else f"{100 * fraction:.1f}%"


def points(fraction: float) -> str:
    """A difference of two percentages."""
    return f"{100 * fraction:+z.1f}"


def score(value: float) -> str:
    return f"{value:.2f}"


def span(interval: Sequence[float] | None, spell: Callable[[float], str]) -> str:
    return ABSENT if interval is None else f"{spell(interval[0]).removesuffix('%')} to {spell(interval[1])}"
