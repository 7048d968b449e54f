"""The one list of checks that take seconds. A run makes them, and so do `submit` and `check` in its place."""

from collections.abc import Callable, Collection, Container
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from importlib.util import find_spec
from itertools import islice
from typing import Literal

from avlm.checkpoints.watch import Watch
from avlm.checks.choices import ChoiceRows, explain_no_choices, find_choices, warn_of_unreadable
from avlm.checks.findings import Findings
from avlm.config.spec import RunSpec
from avlm.console import RunWarning, collect_warnings, record, say, warn
from avlm.data.dataset import ClipRows, Dataset
from avlm.driver import display
from avlm.driver.inputs import Inputs
from avlm.errors import RefusedError, RowError, count, describe
from avlm.families.family import Family
from avlm.families.sources import ModelSources
from avlm.media.paths import Media, file_sizes, require_medium_file
from avlm.runs.files import require_writable
from avlm.runs.folder import run_to_resume
from avlm.runs.info import RUN_INFO, RunInfo
from avlm.runs.journal import JournalIndex
from avlm.runs.merge import PREDICTIONS
from avlm.runs.sweep import SweepInfo

EXAMPLES = 3
LINES_SHOWN = 30
ROWS_PARSED = 20_000  # a million would hold the GPUs up for a minute, only to warn of what the run reports anyway
Check = Literal["output", "clips", "decoder", "model", "rows", "resume"]


class Preflight:
    """Opens runs' inputs, which stay open with `resources`. Runs that read the same rows share them."""

    def __init__(self, resources: ExitStack, leave_out: Container[Check] = (), sweep: SweepInfo | None = None) -> None:
        self._resources, self._leave_out, self._sweep = resources, leave_out, sweep
        self._datasets: dict[str, Dataset] = {}
        self._row_warnings: dict[Dataset, list[RunWarning]] = {}
        self._choices: dict[Dataset, ChoiceRows] = {}

    def of(
        self,
        spec: RunSpec,
        family: Family,
        attempt: Callable[[], AbstractContextManager[None]] = nullcontext,
        on_malformed: Callable[[int, str], None] | None = None,
    ) -> Inputs:
        """The first refusal ends this, unless `attempt` catches it."""
        dataset = sources = watch = None
        leave_out = self._leave_out
        with collect_warnings(list(spec.warnings)) as warnings:
            if "output" not in leave_out:
                with attempt():
                    require_writable(spec.run_dir, spec.cite("base_output_dir"))
            with attempt():
                dataset = self._dataset(spec, on_malformed)
                if "clips" not in leave_out:
                    require_openable_clips(spec, dataset, in_this_python="decoder" not in leave_out)
            if "model" not in leave_out:
                with attempt():
                    found = family.inspect(spec)
                    watch = Watch(list(found.files().values()))
                    spec, sources = family.as_trained(spec, found), found
            if dataset and sources:
                if not self._sweep:
                    display.show_inputs(spec, sources, dataset)
                _warn_of_what_rows_show(spec, dataset)
            if dataset and "rows" not in leave_out:
                with attempt():
                    self._check_rows_once(spec, dataset)
            if dataset and spec.sampling.choice_probs:
                with attempt():
                    self._check_choices(spec, dataset)
            if dataset and sources and spec.output.resume and "resume" not in leave_out:
                with attempt():
                    _run_to_resume(spec, dataset, sources, self._sweep)
        return Inputs(spec, family, dataset, sources, watch, warnings)

    def finds_no_choices(self, opened: Collection[Inputs], runs: Collection[RunSpec]) -> bool:
        """Whether a sweep's `choice_probs` is in vain in every cell. One that didn't open may have had a use for it."""
        found = [self._choices[each.dataset] for each in opened if each.dataset and each.spec.sampling.choice_probs]
        asking = [run for run in runs if run.sampling.choice_probs]
        if not self._sweep or len(found) < len(asking) or any(map(_has_begun, asking)):
            return False
        return not any(choices.has_any for choices in found)

    def _check_choices(self, spec: RunSpec, dataset: Dataset) -> None:
        if dataset not in self._choices:
            # Who leaves out the quick look at the rows reads them all.
            self._choices[dataset] = find_choices(dataset, None if "rows" in self._leave_out else ROWS_PARSED)
        if self._choices[dataset].has_any:
            warn_of_unreadable(spec, self._choices[dataset])
        elif self._sweep or _has_begun(spec):  # as a sweep's cell, which may be resumed alone
            warn(explain_no_choices(spec))
        else:
            raise RefusedError(explain_no_choices(spec))

    def _dataset(self, spec: RunSpec, on_malformed: Callable[[int, str], None] | None) -> Dataset:
        key = spec.data.model_dump_json() + spec.view.preprocessing
        if key not in self._datasets:
            dataset = Dataset(spec.data, spec.view.preset, on_malformed)
            self._datasets[key] = self._resources.enter_context(closing(dataset))
        return self._datasets[key]

    def _check_rows_once(self, spec: RunSpec, dataset: Dataset) -> None:
        if dataset in self._row_warnings:
            for warning in self._row_warnings[dataset]:
                record(warning)
            return
        with collect_warnings() as warnings:
            _check_rows(spec, dataset)
        self._row_warnings[dataset] = warnings


def _has_begun(spec: RunSpec) -> bool:
    return spec.output.resume and (spec.run_dir / RUN_INFO).exists()


def _warn_of_what_rows_show(spec: RunSpec, dataset: Dataset) -> None:
    if spec.data.text_only:
        warn(f"{spec.cite('text_only')}: every row is asked without its clip", affects_scores=True)
    elif alone := sum(not dataset.row(index).problem for index in dataset.rows_without_clip):
        warn(f"rows that name no clip are asked as text alone, and the run has {alone:,}", affects_scores=True)
    # A key `fps` may have been meant to describe the file, and it makes a sweep over video_fps change nothing.
    groups = (group for group in dataset.clips if any(each.fps is not None or each.max_frames for each in group.media))
    if own := sum(len(group.indices) for group in groups):
        mend = 'if they only describe the file, move them into `metadata`, or in a table set columns: "fps="'
        warn(f"the frame settings of {count(own, 'row')}, such as `fps`, beat the run's; {mend}", affects_scores=True)


def require_openable_clips(spec: RunSpec, dataset: Dataset, in_this_python: bool = True) -> None:
    if in_this_python and spec.view.video_decoder == "decord" and find_spec("decord") is None:
        raise RefusedError(f"{spec.cite('video_decoder')}, but it isn't installed; install avlm's decord extra")
    dataset.require_some_clip()
    dataset.label_times.require_labels(spec.data)


def _run_to_resume(spec: RunSpec, dataset: Dataset, sources: ModelSources, sweep: SweepInfo | None) -> RunInfo | None:
    # Only the nodes know what the dtype `auto` means, the arithmetic, and how many ranks share a replica.
    earlier = RunInfo.read(spec.run_dir) if (spec.run_dir / RUN_INFO).exists() else None
    dtype = earlier.dtype if earlier and spec.execution.dtype == "auto" else spec.execution.dtype
    info = RunInfo.describe(spec, dataset, sources.fingerprints(), dtype, earlier.replica_size if earlier else 1)
    return run_to_resume(spec.run_dir, info, sources.unchanged_since_format_1, sweep)


def is_answered(inputs: Inputs, sweep: SweepInfo | None) -> bool:
    """Whether a resume would change nothing: the run has finished, and its failed rows are sure to fail again."""
    spec, dataset, sources = inputs.spec, inputs.dataset, inputs.sources
    earlier = _run_to_resume(spec, dataset, sources, sweep) if spec.output.resume and dataset and sources else None
    if not (earlier and dataset and earlier.attempts[-1].outcome == "finished"):
        return False
    answered = JournalIndex(spec.run_dir, earlier.rows).answered()
    for group in dataset.groups:
        is_worth_asking = any(not answered[index] and not dataset.row(index).problem for index in group.indices)
        if is_worth_asking and not _fault_of(group.media):
            return False
    return (spec.run_dir / PREDICTIONS).exists()


def askable_rows(dataset: Dataset, group: ClipRows, findings: Findings) -> list[int]:
    """The group's indices without the rows that can't be asked, which go to `findings`."""
    rows = list(map(dataset.row, group.indices))
    for row in rows:
        if row.problem:
            findings.add_rows(dataset, [row.index], row.problem, group.path)
    return [row.index for row in rows if not row.problem]


def _check_rows(spec: RunSpec, dataset: Dataset) -> None:
    """Warns of the rows that are sure to fail, and refuses the data if that is all of them."""
    findings, parsed, can_answer_some = Findings(), 0, False
    paths = list({medium.path for group in dataset.clips for medium in group.media})
    sizes = dict(zip(paths, file_sizes(paths), strict=True))
    for group in dataset.groups:
        indices = group.indices
        if parsed < ROWS_PARSED or not can_answer_some:
            indices, parsed = askable_rows(dataset, group, findings), parsed + len(indices)
        # Reading every clip's start would take minutes.
        doubtful = tuple(medium for medium in group.media if not can_answer_some or not sizes[medium.path])
        if fault := _fault_of(doubtful) if indices else None:
            findings.add_rows(dataset, indices, *fault)
        can_answer_some |= bool(indices and not fault)
    listed = "".join(f"\n  {line}" for line in islice(findings.lines(EXAMPLES), LINES_SHOWN))
    if not can_answer_some:
        spec.refuse_new_run(f"every row would fail.{listed}")
    elif findings.failing_rows:
        rows = ("at least " if parsed < len(dataset) else "") + count(findings.failing_rows, "row")
        warn(f"{rows} will fail; `avlm check` finds and lists them all.{listed}")
    elif parsed < len(dataset):
        say(f"note: only {parsed:,} rows were checked beforehand; `avlm check` reads them all")


def _fault_of(media: Media) -> tuple[str, str] | None:
    """The first cause, and its medium's path."""
    for medium in media:
        try:
            require_medium_file(medium)
        except (FileNotFoundError, ValueError):
            return "the file is missing", medium.path
        except (RowError, OSError) as error:
            return describe(error), medium.path
    return None
