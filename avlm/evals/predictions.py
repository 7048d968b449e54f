"""A folder's predictions, whichever tool wrote them, and what a reader of any figure must know about them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from avlm.data.jsonl import read_json_rows
from avlm.errors import RefusedError, list_names
from avlm.evals.earlier_tool import doubt_about_thoughts, with_cut_thoughts_marked
from avlm.evals.record import Prediction, read_record
from avlm.evals.samples import require_valid_samples, samples_of
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.merge import PARTIAL_PREDICTIONS, PREDICTIONS
from avlm.runs.records import FAILED, MCQ, OPEN_ENDED, SUCCESS
from avlm.runs.sweep import SWEEP_INFO

_NEEDED_KEYS = {"ground_truth", "prediction", "inference_status"}


@dataclass(frozen=True)
class Predictions:
    """A file of predictions, and the record of the run that wrote it."""

    path: Path
    rows: list[Prediction]
    info: RunInfo | None  # the earlier tool wrote none
    digest: str
    version: tuple[int, int] | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = _find(folder)
        version, digest, rows = _version(path), hashlib.sha256(), list[Prediction]()
        missing = set(_NEEDED_KEYS)
        for line, text, record, _ in read_json_rows(path):
            require_valid_samples(record, f"{path}, line {line}")
            digest.update(text + b"\n")
            rows.append(read_record(record, len(rows)))
            missing.difference_update(record)
        if not rows:
            raise RefusedError(f"{path} holds no rows")
        if missing:
            raise RefusedError(f"{path} holds no predictions: no row has {' or '.join(sorted(missing))}")
        _require_equal_samples(path, rows)
        info = RunInfo.read(folder) if (folder / RUN_INFO).exists() else None
        return cls(path, with_cut_thoughts_marked(rows), info, digest.hexdigest(), version)

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def is_partial(self) -> bool:
        return self.path.name == PARTIAL_PREDICTIONS or bool(self.info and len(self.rows) < self.info.rows)

    @property
    def is_sample(self) -> bool:
        """Whether max_inference_samples left out rows of the eval file."""
        if not self.info:
            return False
        if self.info.rows_in_file is not None:
            return self.info.rows < self.info.rows_in_file
        # Format 1 has only the setting. A limit that the rows didn't reach left none out.
        return 0 < (self.info.settings.get("max_inference_samples") or 0) <= self.info.rows

    def has_changed(self) -> bool:
        return _version(self.path) != self.version

    def of_kind(self, kind: str) -> list[Prediction]:
        return [row for row in self.rows if row.kind == kind]

    def of_no_known_kind(self) -> list[Prediction]:
        return [row for row in self.rows if row.kind not in (MCQ, OPEN_ENDED)]

    def provenance(self) -> dict[str, Any]:
        """What a file of results was made from."""
        return {
            "file": self.path.name,
            "sha256": self.digest,
            "rows": len(self.rows),
            "partial": self.is_partial,
            "sample": self.is_sample,
        }


def _find(folder: Path) -> Path:
    try:
        names = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise RefusedError(f"{folder}: {error.strerror}; name the folder that holds {PREDICTIONS}") from None
    for name in (PREDICTIONS, PARTIAL_PREDICTIONS):
        if name in names:
            return folder / name
    if SWEEP_INFO in names:
        raise RefusedError(f"{folder} is a sweep; name one of its cells")
    mend = "; the run hasn't finished, and `avlm merge` writes the rows that are done" if RUN_INFO in names else ""
    raise RefusedError(f"{folder} has no {PREDICTIONS}{mend}")


def _require_equal_samples(path: Path, rows: list[Prediction]) -> None:
    examples = {len(samples_of(row.record)): row for row in reversed(rows) if not row.error}
    if len(examples) > 1:
        found = list_names([f"{row.label} has {number}" for number, row in sorted(examples.items())])
        raise RefusedError(f"{path}: the rows differ in their number of samples ({found}); score each run's rows apart")


def _version(path: Path) -> tuple[int, int] | None:
    """Enough to notice that the file was written again."""
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None


def caveats_of(predictions: Predictions) -> list[str]:
    return [*_on_the_run(predictions), *_on_the_rows(predictions)]


def _on_the_run(predictions: Predictions) -> Iterator[str]:
    info = predictions.info
    if predictions.is_partial:
        whole = f" of {info.rows:,}" if info else ""
        yield f"the predictions are partial: {len(predictions.rows):,}{whole} rows, and no random sample of them"
    elif info and info.attempts and info.attempts[-1].outcome != "finished":
        yield "the run's last attempt hasn't finished, so its journals may hold newer answers than these"
    if not info:
        return
    if predictions.is_sample:
        of_all = f"{info.rows:,} of the file's {info.rows_in_file:,}" if info.rows_in_file else f"{info.rows:,}"
        seed = info.settings.get("max_inference_samples_seed", -1)
        which = f"the first {of_all} rows" if seed < 0 else f"{of_all} rows, drawn with seed {seed}"
        yield f"the run is a sample (max_inference_samples): {which}"
    for message in dict.fromkeys(warning.message for warning in info.warnings if warning.affects_scores):
        yield f"the run warned: {message}"


def _on_the_rows(predictions: Predictions) -> Iterator[str]:
    if others := predictions.of_no_known_kind():
        kinds = list_names([repr(kind) if kind else "missing" for kind in dict.fromkeys(row.kind for row in others)], 3)
        yield (
            f"{len(others):,} of {len(predictions.rows):,} rows are in no score, as their evaluation_type is {kinds}, "
            f"not {MCQ} or {OPEN_ENDED}: {list_names([row.label for row in others])}"
        )
    statuses = (row.record.get("inference_status") for row in predictions.rows)
    if odd := [status for status in statuses if status not in (SUCCESS, FAILED)]:
        yield f"{len(odd):,} rows count as failed: their inference_status is {odd[0]!r}, not {SUCCESS}"
    if doubt := doubt_about_thoughts(predictions.rows):
        yield doubt
