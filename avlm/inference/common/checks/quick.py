"""The checks that take seconds, which `run` and `submit` make too."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice

from avlm.config.settings import Settings
from avlm.console import warn
from avlm.data.dataset import ClipRows, Dataset
from avlm.errors import RefusedError
from avlm.inference.common.checks.findings import Findings, count
from avlm.inference.common.models.sources import ModelSources
from avlm.media.paths import file_sizes
from avlm.runs.folder import run_to_resume
from avlm.runs.info import RUN_INFO, RunInfo

EXAMPLES = 3
LINES_SHOWN = 30


def require_decoder(settings: Settings) -> None:
    if settings.video_decoder == "decord" and find_spec("decord") is None:
        raise RefusedError(f"{settings.cite('video_decoder')}, but it isn't installed; install avlm's decord extra")


def require_writable_output(settings: Settings) -> None:
    nearest = next(folder for folder in (settings.run_dir, *settings.run_dir.parents) if os.path.lexists(folder))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):  # noqa: PTH112 (never raises)
        raise RefusedError(f"{settings.cite('base_output_dir')}: {nearest} is not a folder that can be written to")


def require_resumable(settings: Settings, dataset: Dataset, sources: ModelSources) -> None:
    if not settings.resume:
        return
    # Only the nodes know what the dtype `auto` means, and how many ranks share a replica.
    earlier = RunInfo.read(settings.run_dir) if (settings.run_dir / RUN_INFO).exists() else None
    dtype = earlier.dtype if earlier and settings.dtype == "auto" else settings.dtype
    fingerprints = dataset.fingerprints | sources.fingerprints()
    replica_size = earlier.replica_size if earlier else 1
    info = RunInfo.describe(settings, len(dataset), len(dataset.clips), dtype, fingerprints, replica_size)
    run_to_resume(settings.run_dir, info)


def askable_rows(dataset: Dataset, findings: Findings) -> Iterator[ClipRows]:
    """The dataset's groups without the rows that can't be asked, which go to `findings`."""
    for path, indices in dataset.groups:
        kept = []
        for row in map(dataset.row, indices):
            if row.problem:
                findings.add_rows(dataset, [row.index], row.problem, path)
            else:
                kept.append(row.index)
        if kept:
            yield ClipRows(path, kept)


def warn_of_failing_rows(dataset: Dataset) -> None:
    findings = Findings()
    sizes = dict(zip(paths := [path for path, _ in dataset.clips], file_sizes(paths), strict=True))
    for path, indices in askable_rows(dataset, findings):
        if path and not sizes[path]:
            findings.add_rows(dataset, indices, "the file is " + ("missing" if sizes[path] is None else "empty"), path)
    if findings.failing_rows:
        listed = "".join(f"\n  {line}" for line in islice(findings.lines(EXAMPLES), LINES_SHOWN))
        warn(f"{count(findings.failing_rows, 'row')} will fail; `avlm check` finds and lists them all.{listed}")
