"""Reads the objects of a JSONL file, or of a file that holds one JSON array."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from avlm.errors import RefusedError
from avlm.text_files import open_text


def read_objects(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each object's JSON and its value. A malformed line refuses the file: skipping it would shift every index."""
    with open_text(path) as file:
        is_first = True
        for number, line in enumerate(file, start=1):
            text = line.strip().lstrip("\ufeff")  # files joined by `cat` keep their byte-order marks
            if is_first and text.startswith("["):
                for place, item in enumerate(_parse(line + file.read(), str(path)), start=1):
                    yield to_json(item), _require_object(item, f"{path}, item {place}")
            elif text:
                is_first = False
                where = f"{path}, line {number}"
                yield text.encode(), _require_object(_parse(text, where), where)


def _parse(text: str, where: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise RefusedError(f"{where}: not valid JSON: {str(error).replace('at line 1 column', 'at column')}") from None


def _require_object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RefusedError(f"{where}: a row should be a JSON object, not a {type(value).__name__}")
    return value
