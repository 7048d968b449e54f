"""The one list of checks that take seconds. A run makes them, and so do `submit` and `check` in its place."""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Literal

from avlm.checkpoints.watch import Watch
from avlm.checks.findings import Findings
from avlm.config.spec import RunSpec
from avlm.console import warn
from avlm.data.dataset import ClipRows, Dataset
from avlm.driver import display
from avlm.driver.inputs import Inputs
from avlm.errors import RefusedError, RowError, count, describe
from avlm.families.family import Family
from avlm.families.sources import ModelSources
from avlm.media.paths import file_sizes, require_clip_file
from avlm.runs.files import obstacle_to_writing
from avlm.runs.folder import run_to_resume
from avlm.runs.info import RUN_INFO, RunInfo

EXAMPLES = 3
LINES_SHOWN = 30
Check = Literal["output", "decoder", "model", "rows", "resume"]


def preflight(
    spec: RunSpec,
    family: Family,
    resources: ExitStack,
    leave_out: Container[Check] = (),
    attempt: Callable[[], AbstractContextManager[None]] = nullcontext,
    on_malformed: Callable[[int, str], None] | None = None,
) -> Inputs:
    """Opens a run's inputs and shows them. The first refusal ends this, unless `attempt` catches it."""
    dataset = sources = watch = None
    if "output" not in leave_out:
        with attempt():
            _require_writable_output(spec)
    if "decoder" not in leave_out:
        with attempt():
            _require_decoder(spec)
    with attempt():
        opened = resources.enter_context(closing(Dataset(spec.data, spec.view.preset, on_malformed)))
        opened.require_some_clip()
        dataset = opened
    if "model" not in leave_out:
        with attempt():
            found = family.inspect(spec)
            watch = Watch(list(found.files().values()))
            spec, sources = family.as_trained(spec, found), found
    if dataset and sources:
        display.show_inputs(spec, sources, dataset)
    if dataset and "rows" not in leave_out:
        with attempt():
            _check_rows(spec, dataset)
    if dataset and sources and spec.output.resume and "resume" not in leave_out:
        with attempt():
            _require_resumable(spec, dataset, sources)
    return Inputs(spec, dataset, sources, watch)


def _require_decoder(spec: RunSpec) -> None:
    if spec.view.video_decoder == "decord" and find_spec("decord") is None:
        raise RefusedError(f"{spec.cite('video_decoder')}, but it isn't installed; install avlm's decord extra")


def _require_writable_output(spec: RunSpec) -> None:
    if nearest := obstacle_to_writing(spec.run_dir):
        raise RefusedError(f"{spec.cite('base_output_dir')}: {nearest} is not a folder that can be written to")


def _require_resumable(spec: RunSpec, dataset: Dataset, sources: ModelSources) -> None:
    # Only the nodes know what the dtype `auto` means, and how many ranks share a replica.
    earlier = RunInfo.read(spec.run_dir) if (spec.run_dir / RUN_INFO).exists() else None
    dtype = earlier.dtype if earlier and spec.execution.dtype == "auto" else spec.execution.dtype
    info = RunInfo.describe(spec, dataset, sources.fingerprints(), dtype, earlier.replica_size if earlier else 1)
    run_to_resume(spec.run_dir, info, sources.unchanged_since_format_1)


def askable_rows(dataset: Dataset, findings: Findings) -> Iterator[ClipRows]:
    """The dataset's groups without the rows that can't be asked, which go to `findings`."""
    for group in dataset.groups:
        kept = []
        for row in map(dataset.row, group.indices):
            if row.problem:
                findings.add_rows(dataset, [row.index], row.problem, group.path)
            else:
                kept.append(row.index)
        if kept:
            yield ClipRows(group.clip, kept)


def _check_rows(spec: RunSpec, dataset: Dataset) -> None:
    """Warns of the rows that are sure to fail, and refuses the data if that is all of them."""
    findings, hopeful = Findings(), []
    sizes = dict(zip(paths := [group.path for group in dataset.clips], file_sizes(paths), strict=True))
    for group in askable_rows(dataset, findings):
        if group.path and not sizes[group.path]:
            cause = "the file is missing" if sizes[group.path] is None else "the file is empty"
            findings.add_rows(dataset, group.indices, cause, group.path)
        else:
            hopeful.append(group)
    # Reading every clip's start would take minutes, and the first good one settles this.
    if all(group.path and _fault_of(group.path) for group in hopeful):
        for group in hopeful:
            findings.add_rows(dataset, group.indices, str(_fault_of(str(group.path))), group.path)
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
