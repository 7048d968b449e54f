"""Times as people type them."""

import math
import re
from typing import Any

from avlm.errors import RowError

_CLOCK = re.compile(r"(?:(?:(\d+):(?=[0-5]?\d:))?(\d+):(?=[0-5]?\d(?!\d)))?(\d+(?:[.,]\d*)?|[.,]\d+)\s*s?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}\s*s?", re.ASCII)
_FORMS = "give seconds, m:ss.f or h:mm:ss.f"


def seconds(value: Any) -> float | None:
    """From a number, or from text as seconds, `m:ss.f` or `h:mm:ss.f`. None for a blank."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, str):
        return _from_text(value.strip())
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e9:
        raise RowError(f"{value!r:.40} is not a time; {_FORMS}")
    return abs(float(value))  # without the sign of -0.0


def seconds_if_a_time(value: Any) -> float | None:
    """For a value that may be any label."""
    try:
        return seconds(value)
    except RowError:
        return None


def _from_text(text: str) -> float | None:
    if text.lower() in ("", "nan"):
        return None
    if _GROUPED.fullmatch(text):
        raise RowError(f"the comma in the time {text!r} may mark thousands or decimals; write it with a point or none")
    clock = _CLOCK.fullmatch(text) if len(text) < 40 else None
    if clock is None:
        if re.fullmatch(r"\d+:\d+:\d+[:;]\d+", text):
            raise RowError(f"{text!r:.40} is a timecode that counts frames; {_FORMS}")
        raise RowError(f"{text!r:.40} is not a time; {_FORMS}")
    hours, minutes, rest = clock.groups("0")
    whole, _, fraction = rest.replace(",", ".").partition(".")
    # Adding floats would give 1:08.04 another value than 68.04, and so another group.
    return seconds(float(f"{int(hours) * 3600 + int(minutes) * 60 + int(whole or 0)}.{fraction}"))
