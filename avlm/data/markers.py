"""The tags, such as <video>, by which trainers mark a medium's place in a text."""

import re
from typing import NamedTuple

from avlm.media.paths import Kind

_MEDIUM = r"(?:video(?:[-_]sound)?|image|img|audio|sound|speech|vision)"
_COUNTED = re.compile(r"<\|?(video(?:[-_]sound)?|image|audio|sound|speech)(?:[ _]?(\d{1,4}))?\|?>", re.IGNORECASE)
_KINDS: dict[str, Kind] = {"v": "video", "i": "image"}


class Marker(NamedTuple):
    """A tag that may stand for one medium."""

    text: str
    kind: Kind
    number: int | None  # as in <image 2>


class _Remover:
    """Takes tags from a text's ends and from lines of their own. Within a sentence, a tag is just text."""

    def __init__(self, endings: str) -> None:
        name = rf"(?:(?:start|end)_of_)?{_MEDIUM}(?:{endings})?|so_embedding"
        tag = rf"(?:</?(?:{name})>|<\|(?:{name})\|>)"
        self._own_line = re.compile(rf"^[^\S\n]*+(?:{tag}[^\S\n]*+)++(?:\n|\Z)", re.IGNORECASE | re.MULTILINE)
        self._at_the_start = re.compile(rf"\A(?:\s*+{tag})++", re.IGNORECASE)
        self._series = re.compile(rf"(?:{tag}\s*+)++", re.IGNORECASE)

    def __call__(self, text: str) -> str:
        if "<" not in text:
            return text
        text = self._at_the_start.sub("", self._own_line.sub("", text))
        return self._series.sub(lambda series: "" if series.end() == len(text) else series[0], text)


without_markers = _Remover(r"[ _]?\d+|_start|_end|_pad|_bos|_eos")
without_unnumbered_markers = _Remover(r"_start|_end|_pad|_bos|_eos")  # a question may refer to <image 2>


def split_at_markers(text: str) -> list[str | Marker]:
    """Wherever they are, as LLaMA-Factory and ms-swift read them."""
    pieces: list[str | Marker] = []
    start = 0
    for tag in _COUNTED.finditer(text):
        kind = _KINDS.get(tag[1][0].lower(), "sound")
        pieces += [text[start : tag.start()], Marker(tag[0], kind, int(tag[2]) if tag[2] else None)]
        start = tag.end()
    return [*pieces, text[start:]]
