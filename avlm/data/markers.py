"""The tags by which trainers mark a clip's place in a text, such as <video>, or LLaVA-Video's <image>."""

import re

_MEDIUM = r"(?:video(?:[-_]sound)?|image|img|audio|sound|speech|vision)"
_NAME = rf"(?:(?:start|end)_of_)?{_MEDIUM}(?:[ _]?\d+|_start|_end|_pad|_bos|_eos)?|so_embedding"
_MARKER = rf"(?:</?(?:{_NAME})>|<\|(?:{_NAME})\|>)"
_OWN_LINE = re.compile(rf"^[^\S\n]*+(?:{_MARKER}[^\S\n]*+)++(?:\n|\Z)", re.IGNORECASE | re.MULTILINE)
_OPENING = re.compile(rf"\A(?:\s*+{_MARKER})++", re.IGNORECASE)
_SERIES = re.compile(rf"(?:{_MARKER}\s*+)++", re.IGNORECASE)


def without_markers(text: str) -> str:
    """Drops those at either end or on a line of their own. Within a sentence, a tag is just text."""
    if "<" not in text:
        return text
    text = _OPENING.sub("", _OWN_LINE.sub("", text))
    return _SERIES.sub(lambda series: "" if series.end() == len(text) else series[0], text)
