"""Packs rows, or reports on them, into messages of a limited size."""

import json
from collections.abc import Iterable
from typing import Any

_SHORTEST_TEXT = 8  # leaves a row's reference whole
_CHARS_PER_LIST_ITEM = 10  # lists shrink in step with texts
_WRAPPING = len('{"reports":[]}')


def as_message(key: str, items: list[Any]) -> str:
    return _compact({key: items})


def pack(items: Iterable[Any], max_chars: int, at_least: int = 1) -> list[list[Any]]:
    """In order. Items are shortened until `at_least` of them fit a chunk."""
    chunks: list[list[Any]] = []
    room = 0
    for item in items:
        item = _shortened(item, (max_chars - _WRAPPING) // at_least - 1)
        if (size := len(_compact(item)) + 1) > room:
            chunks.append([])
            room = max_chars - _WRAPPING
        chunks[-1].append(item)
        room -= size
    return chunks


def _shortened(item: Any, max_chars: int) -> Any:
    short, length = item, max_chars
    while len(_compact(short)) > max_chars and length > _SHORTEST_TEXT:
        length = max(_SHORTEST_TEXT, length * 3 // 4)
        short = _cut(item, length)
    return short


def _cut(value: Any, length: int) -> Any:
    if isinstance(value, dict):
        return {key: _cut(part, length) for key, part in value.items()}
    if isinstance(value, list):
        return [_cut(part, length) for part in value[: max(1, length // _CHARS_PER_LIST_ITEM)]]
    return f"{value[:length]}…" if isinstance(value, str) and len(value) > length else value


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace").decode()
