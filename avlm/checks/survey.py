"""Everything that can be learnt of a run without a GPU and without reading the model's weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from avlm.checks.cells import require_shown_alike
from avlm.checks.choices import explain_no_choices
from avlm.checks.clips import Opened, count_prompt_tokens, open_clips
from avlm.checks.findings import Findings
from avlm.checks.preflight import Preflight, askable_rows, require_openable_clips
from avlm.config.parallelism import nodes_of_a_replica, replica_size
from avlm.config.spec import RunSpec
from avlm.console import about, warn
from avlm.data.dataset import Dataset
from avlm.driver import display
from avlm.driver.inputs import Inputs
from avlm.engine.replica import Replica
from avlm.errors import RefusedError, count
from avlm.families.family import Family
from avlm.families.loaded import LoadedModel, Placement
from avlm.families.sources import ModelSources, how_shown
from avlm.media.clip import MediaOptions
from avlm.runs.job import JobSpec
from avlm.runs.sweep import SweepInfo


@dataclass
class Survey:
    """What `avlm check` found."""

    refusals: list[str] = field(default_factory=list)  # each would stop the whole run
    findings: Findings = field(default_factory=Findings)
    figures: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def noting_refusal(self) -> Iterator[None]:
        """One refusal must not hide the next."""
        try:
            yield
        except RefusedError as error:
            self.refusals.append(str(error))


def survey_job(
    job: JobSpec, find_family: Callable[[RunSpec], Family], ranks_on_node: int, decode: bool
) -> list[Survey]:
    """One for each run."""
    surveys, opened, said = [], {}, set[str]()
    with ExitStack() as resources:
        surveyor = _Surveyor(resources, ranks_on_node, decode, job.sweep)
        for number, (name, spec) in enumerate(zip(job.cell_names, job.runs, strict=True)):
            with about(name, said):
                result, opened[number] = surveyor.survey(spec, find_family(spec))
            surveys.append(result)
        has_no_choices = surveyor.preflight.finds_no_choices(opened.values(), job.runs)
        for number, result in enumerate(surveys):
            if has_no_choices and job.runs[number].sampling.choice_probs:
                result.refusals.append(explain_no_choices(job.runs[number]))
            with result.noting_refusal():
                require_shown_alike(job, number, opened)
        if job.sweep:
            display.show_cells(job, opened)
    return surveys


class _Surveyor:
    """Surveys runs. What they share, such as their clips or their prompts, is looked at once."""

    def __init__(self, resources: ExitStack, ranks_on_node: int, decode: bool, sweep: SweepInfo | None) -> None:
        self.preflight = Preflight(resources, ["clips", "rows"], sweep)
        self._ranks_on_node, self._decode, self._shows_inputs = ranks_on_node, decode, not sweep
        self._loads: dict[str, LoadedModel] = {}
        self._malformed: dict[Path, Findings] = {}
        self._clips: dict[object, tuple[Findings, list[Opened]]] = {}
        self._prompts: dict[object, tuple[Findings, list[int]]] = {}

    def survey(self, spec: RunSpec, family: Family) -> tuple[Survey, Inputs]:
        """The preflight, then the loader without weights, then every clip and every prompt."""
        result, malformed, model = Survey(), Findings(), None
        inputs = self.preflight.of(spec, family, result.noting_refusal, malformed.add)
        spec, _, dataset, sources, *_ = inputs
        if (malformed := self._malformed.setdefault(spec.data.data_path, malformed)).failing_rows:
            result.refusals.append("\n  ".join([f"{spec.data.data_path} has malformed lines.", *malformed.lines()]))
        with result.noting_refusal():
            model = self._load_dry(spec, family, sources) if sources else None
        if dataset:
            with result.noting_refusal():
                self._survey_rows(spec, dataset, sources, model, result)
        return result, inputs

    def _load_dry(self, spec: RunSpec, family: Family, sources: ModelSources) -> LoadedModel | None:
        """The run's own loader, so that it refuses what the run would."""
        dtype = getattr(torch, spec.execution.dtype_on(is_gpu=spec.execution.device != "cpu"))
        nodes = nodes_of_a_replica(spec.execution, self._ranks_on_node)
        replica = Replica(replica_size(spec.execution, self._ranks_on_node, nodes))
        placement = Placement(torch.device("meta"), dtype, replica)
        if nodes > 1:
            spanned = f"{nodes} nodes of {count(self._ranks_on_node, 'rank')}"
            warn(f"a replica spans {spanned}, so submit this with num_nodes a multiple of {nodes}")
        first = self._loads.get(key := family.load_key(spec, sources))
        if first and first.variant:
            return first.variant(spec, sources)
        if model := family.load_dry(spec, sources, placement):
            self._loads[key] = model
            if self._shows_inputs:
                display.show_details(model.details | {"dtype": placement.dtype_name})
        return model

    def _survey_rows(
        self, spec: RunSpec, dataset: Dataset, sources: ModelSources | None, model: LoadedModel | None, result: Survey
    ) -> None:
        if model:
            options = model.prompter.media_options
        else:
            options = MediaOptions.of(spec.view, spec.view.audio_sampling_rate if spec.view.include_audio else None)
        result.figures["rows"] = f"{len(dataset):,}"
        if (dataset, options) not in self._clips:
            kept = (group._replace(indices=askable_rows(dataset, group, result.findings)) for group in dataset.groups)
            groups = [group for group in kept if group.indices]
            require_openable_clips(spec, dataset)
            opened = open_clips(spec, options, dataset, groups, result.findings, self._decode)
            self._clips[dataset, options] = result.findings, opened
        result.findings, clips = self._clips[dataset, options]
        result.figures |= _clip_figures(spec, len(dataset.clips), clips, hears=bool(options.sampling_rate))
        if not model or not sources:
            return
        template, view = str(model.prompter.processor.chat_template), spec.view.model_dump_json(exclude={"sources"})
        budget = spec.sampling.reasoning_budget  # which the prompt tells the model
        key = (dataset, options, view, budget, template, how_shown(sources), sources.config_folder)
        if key not in self._prompts:
            findings = copy.deepcopy(result.findings)
            self._prompts[key] = findings, count_prompt_tokens(model.prompter, dataset, clips, findings)
        result.findings, lengths = self._prompts[key]
        if lengths:
            result.figures["prompt tokens"] = f"about {sum(lengths):,}; {_spread(lengths)} a row"
            result.figures["memory a rank"] = _memory(model, max(lengths) + spec.sampling.max_new_tokens)


def _clip_figures(spec: RunSpec, named: int, clips: list[Opened], hears: bool) -> dict[str, str]:
    opened = [clip.outlines for clip in clips if clip.outlines]
    if not opened:
        return {"clips": f"{named:,}"}
    frames = [len(outline.steady_indices) for outlines in opened for outline in outlines]
    silent = sum(not any(outline.samples for outline in outlines) for outlines in opened)
    capped = frames.count(spec.view.max_video_frames)
    of_sound = f", {silent:,} of them without sound" if hears else ""
    of_cap = f", {capped:,} at max_video_frames" if capped else ""
    return {
        "clips": f"{named:,}; {len(opened):,} opened{of_sound}",
        "frames": f"{sum(frames):,}; {_spread(frames)} a clip{of_cap}",
    }


def _spread(numbers: list[int]) -> str:
    low, high = min(numbers), max(numbers)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _memory(model: LoadedModel, tokens: int) -> str:
    """Rows take memory for their keys as they grow, and wait if there is none, so only the longest has to fit."""
    weights = f"{model.weight_bytes / 2**30:.1f} GiB of weights"
    if model.working_bytes is None:
        return f"{weights}, and what the model takes to run one row of {tokens:,} tokens"
    total = model.weight_bytes + model.working_bytes(tokens)
    return f"about {total / 2**30:.1f} GiB or more: {weights}, and room to run one row of {tokens:,} tokens"
