"""Everything that can be learnt of a run without a GPU and without reading the model's weights."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch

from avlm.config.parallelism import replica_size
from avlm.config.settings import Settings
from avlm.console import warn
from avlm.data.dataset import Dataset
from avlm.engine.replica import Replica
from avlm.errors import RefusedError
from avlm.inference.common import display
from avlm.inference.common.checks import quick
from avlm.inference.common.checks.clips import Opened, count_prompt_tokens, open_clips
from avlm.inference.common.checks.findings import Findings
from avlm.inference.common.feed import media_options
from avlm.inference.common.models import BUILT_IN, find_loader
from avlm.inference.common.models.base import LoadedModel, Placement
from avlm.inference.common.models.sources import ModelSources, find_sources
from avlm.inference.common.models.training import as_trained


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


def preflight(settings: Settings, ranks_on_node: int, decode: bool) -> Report:
    report, sources, model = Report(), None, None
    with report.noting_refusal():
        quick.require_writable_output(settings)
    with report.noting_refusal():
        sources = find_sources(settings)
        settings = as_trained(settings, sources)
        model = _model_without_weights(settings, sources, ranks_on_node)
    with report.noting_refusal():
        _check_data(settings, sources, model, report, decode)
    return report


def _model_without_weights(settings: Settings, sources: ModelSources, ranks_on_node: int) -> LoadedModel | None:
    """The run's own loader, so that it refuses what the run would."""
    load = find_loader(settings)
    if settings.model_name not in BUILT_IN:
        warn(f"{settings.cite('model_name')} is a plug-in, so its tensors and prompts can't be checked without loading")
        return None
    automatic = "float32" if settings.device == "cpu" else "bfloat16"
    dtype = getattr(torch, automatic if settings.dtype == "auto" else settings.dtype)
    placement = Placement(torch.device("meta"), dtype, Replica(replica_size(settings, ranks_on_node)))
    model = load(settings, sources, placement)
    display.show_details(model.details | {"dtype": placement.dtype_name})
    return model


def _check_data(
    settings: Settings, sources: ModelSources | None, model: LoadedModel | None, report: Report, decode: bool
) -> None:
    malformed = Findings()
    try:
        dataset = Dataset(settings, on_malformed=malformed.add)
    finally:
        if malformed.failing_rows:
            report.refusals.append("\n  ".join([f"{settings.data_path} has malformed lines.", *malformed.lines()]))
    with closing(dataset):
        report.figures["rows"] = f"{len(dataset):,}"
        if sources:
            display.show_inputs(settings, sources, dataset)
            with report.noting_refusal():
                quick.require_resumable(settings, dataset, sources)
        groups = list(quick.askable_rows(dataset, report.findings))
        quick.require_decoder(settings)
        dataset.require_some_clip(settings)
        if model:
            options = media_options(settings, model.prompter.sampling_rate, model.prompter.seconds_in_context)
        else:
            options = media_options(settings, settings.audio_sampling_rate if settings.include_audio else None)
        clips = open_clips(settings, options, dataset, groups, report.findings, decode)
        report.figures |= _clip_figures(settings, len(dataset.clips), clips, hears=bool(options.sampling_rate))
        if model and (lengths := count_prompt_tokens(model.prompter, dataset, clips, report.findings)):
            report.figures["prompt tokens"] = f"about {sum(lengths):,}; {_spread(lengths)} a row"
            report.figures["memory a rank"] = _memory(model, max(lengths) + settings.max_new_tokens)


def _clip_figures(settings: Settings, named: int, clips: list[Opened], hears: bool) -> dict[str, str]:
    outlines = [clip.outline for clip in clips if clip.outline]
    if not outlines:
        return {"clips": f"{named:,}"}
    frames = [len(outline.steady_indices) for outline in outlines]
    silent, capped = sum(not outline.samples for outline in outlines), frames.count(settings.max_video_frames)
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
