"""Journals to predictions.jsonl and predictions.json, a record at a time."""

from pathlib import Path

from pydantic_core import from_json, to_json

from avlm.runs.files import publish
from avlm.runs.journal import JournalIndex, RowState

PREDICTIONS = "predictions.jsonl"
PARTIAL_PREDICTIONS = "predictions.partial.jsonl"


def publish_predictions(index: JournalIndex, run_dir: Path) -> Path:
    """While rows are left, the files get another name, so that nothing scores a part as if it were the whole."""
    if RowState.LEFT in index.states:
        _write(index, run_dir / PARTIAL_PREDICTIONS)
        return run_dir / PARTIAL_PREDICTIONS
    _write(index, run_dir / PREDICTIONS)
    for suffix in (".jsonl", ".json"):
        (run_dir / PARTIAL_PREDICTIONS).with_suffix(suffix).unlink(missing_ok=True)
    return run_dir / PREDICTIONS


def _write(index: JournalIndex, path: Path) -> None:
    """Writes `path`, and beside it the same records as an indented array."""
    with publish(path) as lines, publish(path.with_suffix(".json")) as array:
        array.write(b"[")
        separator = b""
        for line in index.lines():
            lines.write(line + b"\n")
            array.write(separator + to_json([from_json(line, cache_strings="keys")], indent=2)[1:-2])
            separator = b","
        array.write(b"\n]\n")
