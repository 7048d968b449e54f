"""What an earlier run left in the folder: to be resumed, or moved aside."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from avlm.config.spec import TRAINED_KEYS
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.runs.heartbeat import STATUS
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.journal import JOURNALS, JournalIndex
from avlm.runs.sweep import SCORES_CSV, SWEEP_INFO, SweepInfo

# Scores go with the predictions that they were made from. Anything else in the folder is the user's, and stays.
_RUN_ENTRIES = (
    "predictions.jsonl", "predictions.json", "predictions.partial.jsonl", "predictions.partial.json", "mcq",
    "llm_judge", "report.html", SCORES_CSV, JOURNALS, RUN_INFO, SWEEP_INFO,
)  # fmt: skip
_PREVIOUS = "previous"
OWN_ENTRIES = (*_RUN_ENTRIES, _PREVIOUS, STATUS)
_START_AFRESH = "run without resume to start afresh (the earlier run is kept in previous/)."
_CHECKPOINT_KEYS = {"weights": "model_path", "adapter": "adapter_path", "shown_like": "adapter_path"}  # by fingerprint
FingerprintCheck = Callable[[Mapping[str, str | None]], list[str]]  # gives the names of those that still hold


def holds_run(folder: Path) -> bool:
    """Or a sweep, finished or only queued, and from either tool."""
    marks = ("predictions.jsonl", "predictions.partial.jsonl", RUN_INFO, SWEEP_INFO, STATUS)
    return any(os.path.exists(folder / mark) for mark in marks)  # noqa: PTH110 (never raises)


def run_to_resume(
    run_dir: Path, wanted: RunInfo, unchanged_since_format_1: FingerprintCheck, sweep: SweepInfo | None
) -> RunInfo | None:
    """The earlier run, if it goes on. It is refused if its answers would be mixed with different ones."""
    if (run_dir / SWEEP_INFO).exists():
        raise RefusedError(
            f"can't resume {run_dir.resolve()}: it holds a sweep. Vary the same keys, or {_START_AFRESH}"
        )
    if not (run_dir / RUN_INFO).exists():
        if old := sorted((run_dir / JOURNALS).glob("rank_*.json")):
            raise RefusedError(
                f"{old[0].resolve()} is from the earlier inference tool, which recorded neither the weights nor the "
                "settings behind its answers, so they can't be resumed safely. Run without resume: the files are moved "
                "to previous/, and nothing is deleted."
            )
        return None
    earlier = RunInfo.read(run_dir)
    if earlier.format_version == 1:  # which took the model's fingerprints by another rule
        for name in unchanged_since_format_1(earlier.fingerprints):
            earlier.fingerprints[name] = wanted.fingerprints[name]
    if not (changes := "; ".join(wanted.changes_since(earlier))):
        return earlier
    if earlier.begun_in_format > 1 and not any(JournalIndex(run_dir, earlier.rows).answered()):
        return None  # nothing to mix with, and the change may be the mend for what stopped it
    if sweep and _was_saved_again(sweep, wanted, earlier):
        warn(f"{changes}, so the cell is answered anew")
        return None
    mends = "Undo that, move that folder away to answer the cell anew, or" if sweep else "Undo that, or"
    raise RefusedError(f"can't resume {run_dir.resolve()}: {changes}. {mends} {_START_AFRESH}")


def _was_saved_again(sweep: SweepInfo, wanted: RunInfo, earlier: RunInfo) -> bool:
    """A training that restarts from an earlier step writes the later ones again, under the same names."""
    names = [name for name, key in _CHECKPOINT_KEYS.items() if key in sweep.varied]
    saved = {name: earlier.fingerprints.get(name) for name in names}
    trained = {key: earlier.settings.get(key) for key in TRAINED_KEYS}
    rest = wanted.model_copy(
        update={"fingerprints": wanted.fingerprints | saved, "settings": wanted.settings | trained}
    )
    is_same_cell = all(wanted.settings[key] == earlier.settings.get(key) for key in sweep.varied)
    return is_same_cell and rest.fingerprints != wanted.fingerprints and not rest.changes_since(earlier)


def sweep_to_resume(folder: Path, varied: list[str]) -> SweepInfo | None:
    """The earlier sweep, if there is one. Each of its cells is then judged as a run."""
    earlier = SweepInfo.find(folder)
    if earlier and set(earlier.varied) != set(varied):
        problem = f"it varied {', '.join(earlier.varied)}, and this varies {', '.join(varied)}"
    elif not earlier and (folder / RUN_INFO).exists():
        problem = "it holds a single run, and this is a sweep"
    else:
        return earlier
    raise RefusedError(f"can't resume {folder.resolve()}: {problem}. Undo that, or {_START_AFRESH}")


def move_aside(run_dir: Path, new_cells: Iterable[str] = ()) -> Path | None:
    """Returns where the earlier run or sweep went, if there was one."""
    cells = [name for name in new_cells if (run_dir / name / RUN_INFO).exists()]
    with suppress(RefusedError):  # then the cells that are in the way are all that can be found
        cells += [cell.name for cell in sweep.cells] if (sweep := SweepInfo.find(run_dir)) else []
    # Never a cell's whole folder: it may be the checkpoint that it is named after.
    names = [*(f"{cell}/{entry}" for cell in dict.fromkeys(cells) for entry in OWN_ENTRIES), *_RUN_ENTRIES]
    entries = [run_dir / name for name in names if (run_dir / name).exists()]
    destination = set_aside(run_dir, entries) if entries else None
    for cell in cells:
        with suppress(OSError):
            (run_dir / cell).rmdir()
    return destination


def set_aside(run_dir: Path, entries: list[Path]) -> Path:
    """Moves them to a new folder in previous/, and returns that."""
    stamp = datetime.now().strftime("%Y%m%d_%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(2)))
    destination = next(path for name in names if not (path := run_dir / _PREVIOUS / name).exists())
    for entry in entries:
        target = destination / entry.relative_to(run_dir)
        target.parent.mkdir(parents=True, exist_ok=True)
        entry.rename(target)
    return destination.resolve()
