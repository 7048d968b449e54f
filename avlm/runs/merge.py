"""Journals to predictions.jsonl and predictions.json, a record at a time."""

from itertools import zip_longest
from pathlib import Path

from pydantic_core import from_json, to_json

from avlm.console import say
from avlm.runs.files import publish
from avlm.runs.folder import set_aside
from avlm.runs.info import RunInfo
from avlm.runs.journal import JournalIndex, RowState

PREDICTIONS = "predictions.jsonl"
PARTIAL_PREDICTIONS = "predictions.partial.jsonl"
_SCORES = (
    "mcq/mcq_results*.json", "mcq/mcq_rows*.jsonl", "llm_judge/llm_judge_*", "report.html",
    "predictions.csv", "predictions.partial.csv",
)  # fmt: skip


def publish_predictions(index: JournalIndex, run_dir: Path) -> Path:
    """While rows are left, the files get another name, so that nothing scores a part as if it were the whole."""
    if RowState.LEFT in index.states:
        _write(index, run_dir / PARTIAL_PREDICTIONS)
        return run_dir / PARTIAL_PREDICTIONS
    _write(index, run_dir / PREDICTIONS)
    for suffix in (".jsonl", ".json"):
        (run_dir / PARTIAL_PREDICTIONS).with_suffix(suffix).unlink(missing_ok=True)
    return run_dir / PREDICTIONS


def is_eval_file(path: Path) -> bool:
    """Whether a file in a run's folder is the one that the run was asked from."""
    data_path = str(RunInfo.read(path.parent).settings.get("data_path"))
    try:
        return path.samefile(data_path)
    except OSError:
        return False


def _write(index: JournalIndex, path: Path) -> None:
    """Writes `path`, and beside it the same records as an indented array."""
    scores = [file for pattern in _SCORES for file in path.parent.glob(pattern)]  # true of one version only
    scores = [file for file in scores if file.suffix != ".csv" or not is_eval_file(file)]
    if scores and not _holds(path, index):
        say(f"the predictions change, so their scores and report were moved to {set_aside(path.parent, scores)}")
    with publish(path) as lines, publish(path.with_suffix(".json")) as array:
        array.write(b"[")
        separator = b""
        for line in index.lines():
            lines.write(line + b"\n")
            array.write(separator + to_json([from_json(line, cache_strings="keys")], indent=2)[1:-2])
            separator = b","
        array.write(b"\n]\n")


def _holds(path: Path, index: JournalIndex) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return all(old == new for old, new in zip_longest(map(bytes.rstrip, file), index.lines()))
