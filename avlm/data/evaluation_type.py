"""A row's `evaluation_type`, which says how it is scored."""

import re
from typing import Any

MCQ = "mcq"
OPEN_ENDED = "open_ended"
_BY_LETTERS = {"mcq": MCQ, "multiplechoice": MCQ, "openended": OPEN_ENDED}


def clean_evaluation_type(value: Any) -> Any:
    """`mcq` or `open_ended`, whatever its case, spaces, hyphens and underscores. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    return _BY_LETTERS.get(re.sub(r"[\W_]", "", value).lower(), value)
