"""What an earlier run left in the folder: to be resumed, or moved aside."""

import itertools
from datetime import datetime
from pathlib import Path

from avlm.errors import RefusedError
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.journal import JOURNALS

# Scores go with the predictions that they were made from. Anything else in the folder is the user's, and stays.
_RUN_ENTRIES = (
    "predictions.jsonl", "predictions.json", "predictions.partial.jsonl", "predictions.partial.json", "mcq",
    "llm_judge", "report.html", JOURNALS, RUN_INFO,
)  # fmt: skip


def run_to_resume(run_dir: Path, wanted: RunInfo) -> RunInfo | None:
    """The earlier run, if there is one. It is refused if its answers would be mixed with different ones."""
    if not (run_dir / RUN_INFO).exists():
        if old := sorted((run_dir / JOURNALS).glob("rank_*.json")):
            raise RefusedError(
                f"{old[0]} is from the earlier inference tool, which recorded neither the weights nor the settings "
                "behind its answers, so they can't be resumed safely. Run without resume: the files are moved to "
                "previous/, and nothing is deleted."
            )
        return None
    earlier = RunInfo.read(run_dir)
    if changes := wanted.changes_since(earlier):
        raise RefusedError(
            f"can't resume {run_dir}: {'; '.join(changes)}. "
            "Undo that, or run without resume to start afresh (the earlier run is kept in previous/)."
        )
    return earlier


def move_aside(run_dir: Path) -> Path | None:
    """Returns where the earlier run went, if there was one."""
    entries = [run_dir / name for name in _RUN_ENTRIES if (run_dir / name).exists()]
    if not entries:
        return None
    stamp = datetime.now().strftime("%Y%m%d_%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(2)))
    destination = next(path for name in names if not (path := run_dir / "previous" / name).exists())
    destination.mkdir(parents=True)
    for entry in entries:
        entry.rename(destination / entry.name)
    return destination
