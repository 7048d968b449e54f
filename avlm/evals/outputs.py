"""Writes results beside the predictions that they were made from."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from avlm.errors import NO_ROOM, RefusedError, StoppedError
from avlm.evals.predictions import Predictions
from avlm.runs.files import publish


def json_path(predictions: Predictions, name: str) -> Path:
    """Results of a part get another name, so that no script takes them for the whole's."""
    path = predictions.folder / name
    return path.with_suffix(".partial.json") if predictions.is_partial else path


def write_json(predictions: Predictions, name: str, content: Mapping[str, Any]) -> Path:
    text = json.dumps(content, indent=2, ensure_ascii=False)
    return write_text(predictions, json_path(predictions, name), text + "\n")


def write_text(predictions: Predictions, path: Path, text: str) -> Path:
    if predictions.has_changed():
        raise StoppedError(f"{predictions.path} changed meanwhile, so {path.name} was not written; run this again")
    with about_to_write(path), publish(path) as file:
        file.write(text.encode(errors="replace"))
    return path


@contextmanager
def about_to_write(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(exist_ok=True)
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise RefusedError(f"can't write {path}: {error.strerror}") from None
