"""The checks that take seconds, which `run` and `submit` make too."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from avlm.checks.findings import Findings, count
from avlm.config.spec import RunSpec
from avlm.console import warn
from avlm.data.dataset import ClipRows, Dataset
from avlm.errors import RefusedError, RowError, describe
from avlm.families.sources import ModelSources
from avlm.media.paths import file_sizes, require_clip_file
from avlm.runs.files import obstacle_to_writing
from avlm.runs.folder import run_to_resume
from avlm.runs.info import RUN_INFO, RunInfo

EXAMPLES = 3
LINES_SHOWN = 30


def require_decoder(spec: RunSpec) -> None:
    if spec.view.video_decoder == "decord" and find_spec("decord") is None:
        raise RefusedError(f"{spec.cite('video_decoder')}, but it isn't installed; install avlm's decord extra")


def require_writable_output(spec: RunSpec) -> None:
    if nearest := obstacle_to_writing(spec.run_dir):
        raise RefusedError(f"{spec.cite('base_output_dir')}: {nearest} is not a folder that can be written to")


def require_resumable(spec: RunSpec, dataset: Dataset, sources: ModelSources) -> None:
    if not spec.output.resume:
        return
    # Only the nodes know what the dtype `auto` means, and how many ranks share a replica.
    earlier = RunInfo.read(spec.run_dir) if (spec.run_dir / RUN_INFO).exists() else None
    dtype = earlier.dtype if earlier and spec.execution.dtype == "auto" else spec.execution.dtype
    fingerprints = dataset.fingerprints | sources.fingerprints()
    replica_size = earlier.replica_size if earlier else 1
    info = RunInfo.describe(spec, len(dataset), len(dataset.clips), dtype, fingerprints, replica_size)
    run_to_resume(spec.run_dir, info, sources.unchanged_since_format_1)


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


def check_rows(spec: RunSpec, dataset: Dataset) -> None:
    """Warns of the rows that are sure to fail, and refuses the data if that is all of them."""
    findings, hopeful = Findings(), []
    sizes = dict(zip(paths := [path for path, _ in dataset.clips], file_sizes(paths), strict=True))
    for group in askable_rows(dataset, findings):
        if group.path and not sizes[group.path]:
            cause = "the file is missing" if sizes[group.path] is None else "the file is empty"
            findings.add_rows(dataset, group.indices, cause, group.path)
        else:
            hopeful.append(group)
    # Reading every clip's start would take minutes, and the first good one settles this.
    if all(group.path and _fault_of(group.path) for group in hopeful):
        for path, indices in hopeful:
            findings.add_rows(dataset, indices, str(_fault_of(str(path))), path)
    listed = "".join(f"\n  {line}" for line in islice(findings.lines(EXAMPLES), LINES_SHOWN))
    if findings.failing_rows == len(dataset):
        spec.refuse_new_run(f"every row would fail.{listed}")
    elif findings.failing_rows:
        warn(f"{count(findings.failing_rows, 'row')} will fail; `avlm check` finds and lists them all.{listed}")


def _fault_of(path: str) -> str | None:
    try:
        require_clip_file(Path(path))
    except (RowError, OSError) as error:
        return describe(error)
    return None
