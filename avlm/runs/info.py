"""run_info.json: what a run was asked, with what, and how each attempt went."""

import contextlib
import platform
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from avlm import __version__
from avlm.config.spec import RUN_INFO, RunSpec, changed_settings
from avlm.console import RunWarning
from avlm.data.dataset import Dataset
from avlm.errors import RefusedError
from avlm.runs.files import publish_text

FORMAT_VERSION = 2
Fingerprints = dict[str, str | None]
_PACKAGES = ("torch", "transformers", "triton", "av")
_FINGERPRINTED = {
    "data": "the content of data_path",
    "selection": "the selected rows (max_inference_samples or its seed)",
    "weights": "the weights, config or processor at model_path",
    "adapter": "the adapter",
    "shown_like": "shown_like or its processor settings",
}


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "avlm": __version__}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


class Attempt(BaseModel):
    """One start of the ranks on a run."""

    model_config = ConfigDict(extra="allow")

    started: datetime = Field(default_factory=now)
    ended: datetime | None = None
    outcome: str | None = None  # finished, stopped or crashed; None while it runs, or if it was killed
    launch_id: str | None = None  # shared by attempts that follow each other automatically
    ranks: int = 1
    crashes: dict[int, int] = {}  # by clip number: how often in this launch a rank died while answering it
    host: str = Field(default_factory=platform.node)
    versions: dict[str, str] = Field(default_factory=_versions)
    details: dict[str, str] = {}
    rows_done_before: int = 0
    seconds: dict[str, float] = {}

    def end(self, outcome: str, seconds: dict[str, float]) -> None:
        self.ended, self.outcome = now(), outcome
        self.seconds = {phase: round(spent, 3) for phase, spent in seconds.items()}


class RunInfo(BaseModel):
    """The content of run_info.json: a run's settings, fingerprints, warnings and attempts."""

    model_config = ConfigDict(extra="allow")

    format_version: int = FORMAT_VERSION
    begun_in_format: int = 1  # which format 1 didn't record
    rows: int
    rows_in_file: int | None = None  # more than `rows` in a sample; format 1 didn't record it
    clips: int
    dtype: str
    arithmetic: str | None = None  # of a quantised checkpoint: the formats that stay on the device, or dequantised
    replica_size: int = 1
    settings: dict[str, Any]
    sources: dict[str, str]
    fingerprints: Fingerprints
    warnings: list[RunWarning] = []
    attempts: list[Attempt] = []

    @classmethod
    def describe(
        cls,
        spec: RunSpec,
        dataset: Dataset,
        of_model: Fingerprints,
        dtype: str,
        replica_size: int,
        arithmetic: str | None = None,
    ) -> Self:
        """`of_model` are the fingerprints of the weights and the adapter."""
        values = spec.by_key()
        return cls(
            begun_in_format=1 if spec.continues_format_1 else FORMAT_VERSION,
            rows=len(dataset),
            rows_in_file=dataset.rows_in_file,
            clips=len(dataset.clips),
            dtype=dtype,
            arithmetic=arithmetic,
            settings=values,
            sources={key: spec.source(key) for key in values},
            fingerprints=dataset.fingerprints | of_model,
            replica_size=replica_size,
        )

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        path = run_dir.resolve() / RUN_INFO
        try:
            info = cls.model_validate_json((run_dir / RUN_INFO).read_bytes())
        except OSError as error:
            raise RefusedError(f"{run_dir} is not a run folder: can't read {RUN_INFO} ({error.strerror})") from None
        except ValidationError as error:
            raise RefusedError(f"{path} is damaged or from a newer avlm: {error.errors()[0]['msg']}") from None
        if info.format_version > FORMAT_VERSION:
            raise RefusedError(f"{path} has format version {info.format_version}; it needs a newer avlm")
        return info

    def write(self, run_dir: Path) -> None:
        publish_text(run_dir / RUN_INFO, self.model_dump_json(indent=2) + "\n")

    def changes_since(self, earlier: "RunInfo") -> list[str]:
        """Whatever would make this run's answers differ from the earlier one's."""
        ours, theirs = self.fingerprints, earlier.fingerprints
        changes = [f"{what} changed" for key, what in _FINGERPRINTED.items() if ours.get(key) != theirs.get(key)]
        if self.begun_in_format != earlier.begun_in_format:
            changes.append("another run took the folder")
        if self.dtype != earlier.dtype:
            changes.append(f"dtype was {earlier.dtype} and is {self.dtype}")
        if self.arithmetic and earlier.arithmetic and self.arithmetic != earlier.arithmetic:  # else the weights changed
            changes.append(f"the arithmetic, which the GPU decides, was {earlier.arithmetic} and is {self.arithmetic}")
        if self.settings["reproducible"] and self.replica_size != earlier.replica_size:
            changes.append(f"ranks a replica was {earlier.replica_size} and is {self.replica_size}")
        return changes + changed_settings(earlier.settings, self.settings)
