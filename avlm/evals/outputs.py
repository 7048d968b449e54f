"""Writes results beside the predictions that they were made from."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from avlm.errors import StoppedError
from avlm.evals.predictions import Predictions
from avlm.runs.files import publish_text, writing_to

_NON_FINITE_AS_NULL = json.JSONDecoder(parse_constant=lambda _: None)


def json_path(predictions: Predictions, name: str) -> Path:
    """Results of a part get another name, so that no script takes them for the whole's."""
    path = predictions.folder / name
    return path.with_suffix(f".partial{path.suffix}") if predictions.is_partial else path


def write_json(predictions: Predictions, name: str, content: Mapping[str, Any]) -> Path:
    return write_text(predictions, json_path(predictions, name), as_json(content, indent=2))


def write_json_lines(predictions: Predictions, name: str, lines: Iterable[Mapping[str, Any]]) -> Path:
    return write_text(predictions, json_path(predictions, name), "".join(map(as_json, lines)))


def as_json(content: Mapping[str, Any], indent: int | None = None) -> str:
    """Older predictions may hold NaN and Infinity, which JSON lacks. They are written as null."""
    finite = _NON_FINITE_AS_NULL.decode(json.dumps(content))
    return json.dumps(finite, indent=indent, ensure_ascii=False) + "\n"


def write_text(predictions: Predictions, path: Path, text: str) -> Path:
    if predictions.has_changed():
        raise StoppedError(f"{predictions.path} changed meanwhile, so {path.name} was not written; run this again")
    return write_file(path, text)


def write_file(path: Path, text: str) -> Path:
    with writing_to(path):
        path.parent.mkdir(exist_ok=True)
        publish_text(path, text)
    return path
