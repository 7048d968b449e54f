"""Whether the options that a row has beside its question are listed in the question too."""

import re
from typing import Any

_WORD = re.compile(r"\w+")
_LABEL = r"(?<!\w)(?:[a-z][).:\]、]|[a-z] -|\d[).](?!\d))"
_OWN_LABEL = re.compile(rf"\A\W*{_LABEL}")
_ITEM_START = re.compile(rf"^|{_LABEL}", re.MULTILINE)
_BETWEEN_OPTIONS = re.compile(r"""\n|['"],? ['"]""")  # a list that a CSV file turned into text


def option_texts(value: Any) -> list[str]:
    """From a list, an object by letter, or one text. A lone number only counts them."""
    if isinstance(value, str):
        return _BETWEEN_OPTIONS.split(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [str(item.get("text", item) if isinstance(item, dict) else item) for item in items if item is not None]


def are_listed(options: list[str], prompt: str) -> bool:
    """In their order, each after a label or at a line's start. Within a sentence, the model can't tell its letter."""
    prompt = prompt.casefold()
    starts = (start.end() for start in _ITEM_START.finditer(prompt))  # each option goes on where the last was found
    for option in options:
        words = _WORD.findall(_OWN_LABEL.sub("", option.casefold()))
        if words and not any(_begins_with(prompt, start, words) for start in starts):
            return False
    return True


def _begins_with(text: str, start: int, words: list[str]) -> bool:
    found = _WORD.finditer(text, start)
    return all((match := next(found, None)) and match[0] == word for word in words)
