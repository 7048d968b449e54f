"""A folder's predictions, whether avlm or the earlier tool wrote them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from avlm.data.evaluation_type import MCQ, OPEN_ENDED
from avlm.data.jsonl import read_json_rows
from avlm.errors import RefusedError
from avlm.evals import earlier_tool
from avlm.evals.record import Prediction, read_record
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.merge import PARTIAL_PREDICTIONS, PREDICTIONS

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
        for _, text, record, _ in read_json_rows(path):
            digest.update(text + b"\n")
            rows.append(read_record(record, len(rows)))
            missing.difference_update(record)
        if not rows:
            raise RefusedError(f"{path} holds no rows")
        if missing:
            raise RefusedError(f"{path} holds no predictions: no row has {' or '.join(sorted(missing))}")
        info = RunInfo.read(folder) if (folder / RUN_INFO).exists() else None
        return cls(path, earlier_tool.with_cut_thoughts_marked(rows), info, digest.hexdigest(), version)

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
    mend = "; the run hasn't finished, and `avlm merge` writes the rows that are done" if RUN_INFO in names else ""
    raise RefusedError(f"{folder} has no {PREDICTIONS}{mend}")


def _version(path: Path) -> tuple[int, int] | None:
    """Enough to notice that the file was written again."""
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None
