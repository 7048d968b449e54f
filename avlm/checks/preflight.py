"""Everything that can be learnt of a run without a GPU and without reading the model's weights."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch

from avlm.checks import quick
from avlm.checks.clips import Opened, count_prompt_tokens, open_clips
from avlm.checks.findings import Findings
from avlm.config.parallelism import replica_size
from avlm.config.spec import RunSpec
from avlm.console import warn
from avlm.data.dataset import Dataset
from avlm.driver import display
from avlm.driver.feed import media_options
from avlm.engine.replica import Replica
from avlm.errors import RefusedError
from avlm.families.base import LoadedModel, Placement
from avlm.families.sources import ModelSources, find_sources
from avlm.families.training import as_trained
from avlm.inference.common.models import BUILT_IN, find_loader


@dataclass
class Report:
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


def preflight(spec: RunSpec, ranks_on_node: int, decode: bool) -> Report:
    report, sources, model = Report(), None, None
    with report.noting_refusal():
        quick.require_writable_output(spec)
    with report.noting_refusal():
        sources = find_sources(spec)
        spec = as_trained(spec, sources)
        model = _model_without_weights(spec, sources, ranks_on_node)
    with report.noting_refusal():
        _check_data(spec, sources, model, report, decode)
    return report


def _model_without_weights(spec: RunSpec, sources: ModelSources, ranks_on_node: int) -> LoadedModel | None:
    """The run's own loader, so that it refuses what the run would."""
    load = find_loader(spec)
    if spec.weights.model_name not in BUILT_IN:
        warn(f"{spec.cite('model_name')} is a plug-in, so its tensors and prompts can't be checked without loading")
        return None
    automatic = "float32" if spec.execution.device == "cpu" else "bfloat16"
    dtype = getattr(torch, automatic if spec.execution.dtype == "auto" else spec.execution.dtype)
    placement = Placement(torch.device("meta"), dtype, Replica(replica_size(spec, ranks_on_node)))
    model = load(spec, sources, placement)
    display.show_details(model.details | {"dtype": placement.dtype_name})
    return model


def _check_data(
    spec: RunSpec, sources: ModelSources | None, model: LoadedModel | None, report: Report, decode: bool
) -> None:
    malformed = Findings()
    try:
        dataset = Dataset(spec, on_malformed=malformed.add)
    finally:
        if malformed.failing_rows:
            report.refusals.append("\n  ".join([f"{spec.data.data_path} has malformed lines.", *malformed.lines()]))
    with closing(dataset):
        report.figures["rows"] = f"{len(dataset):,}"
        if sources:
            display.show_inputs(spec, sources, dataset)
            with report.noting_refusal():
                quick.require_resumable(spec, dataset, sources)
        groups = list(quick.askable_rows(dataset, report.findings))
        quick.require_decoder(spec)
        dataset.require_some_clip(spec)
        if model:
            options = media_options(spec, model.prompter.sampling_rate, model.prompter.seconds_in_context)
        else:
            options = media_options(spec, spec.view.audio_sampling_rate if spec.view.include_audio else None)
        clips = open_clips(spec, options, dataset, groups, report.findings, decode)
        report.figures |= _clip_figures(spec, len(dataset.clips), clips, hears=bool(options.sampling_rate))
        if model and (lengths := count_prompt_tokens(model.prompter, dataset, clips, report.findings)):
            report.figures["prompt tokens"] = f"about {sum(lengths):,}; {_spread(lengths)} a row"
            report.figures["memory a rank"] = _memory(model, max(lengths) + spec.sampling.max_new_tokens)


def _clip_figures(spec: RunSpec, named: int, clips: list[Opened], hears: bool) -> dict[str, str]:
    outlines = [clip.outline for clip in clips if clip.outline]
    if not outlines:
        return {"clips": f"{named:,}"}
    frames = [len(outline.steady_indices) for outline in outlines]
    silent, capped = sum(not outline.samples for outline in outlines), frames.count(spec.view.max_video_frames)
    return {
        "clips": f"{named:,}; {len(outlines):,} opened" + f", {silent:,} of them without sound" * hears,
        "frames": f"{sum(frames):,}; {_spread(frames)} a clip" + f", {capped:,} at max_video_frames" * bool(capped),
    }


def _spread(numbers: list[int]) -> str:
    low, high = min(numbers), max(numbers)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _memory(model: LoadedModel, tokens: int) -> str:
    weights = f"{model.weight_bytes / 2**30:.1f} GiB of weights"
    if model.working_bytes is None:
        return f"{weights}, and what the model takes to run {tokens:,} tokens"
    total = model.weight_bytes + model.working_bytes(tokens)
    return f"about {total / 2**30:.1f} GiB or more: {weights}, and room to run {tokens:,} tokens"
