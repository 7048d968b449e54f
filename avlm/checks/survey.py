"""Everything that can be learnt of a run without a GPU and without reading the model's weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from avlm.checks.clips import Opened, count_prompt_tokens, open_clips
from avlm.checks.findings import Findings
from avlm.checks.preflight import askable_rows, preflight, require_openable_clips
from avlm.config.parallelism import replica_size
from avlm.config.spec import RunSpec
from avlm.data.dataset import Dataset
from avlm.driver import display
from avlm.engine.replica import Replica
from avlm.errors import RefusedError
from avlm.families.family import Family
from avlm.families.loaded import LoadedModel, Placement
from avlm.families.sources import ModelSources
from avlm.media.clip import MediaOptions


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


def survey(spec: RunSpec, family: Family, ranks_on_node: int, decode: bool) -> Survey:
    """The preflight, then the loader without weights, then every clip and every prompt."""
    result, malformed, model = Survey(), Findings(), None
    with ExitStack() as resources:
        inputs = preflight(spec, family, resources, ["clips", "rows"], result.noting_refusal, malformed.add)
        spec, dataset, sources, _ = inputs
        if malformed.failing_rows:
            result.refusals.append("\n  ".join([f"{spec.data.data_path} has malformed lines.", *malformed.lines()]))
        with result.noting_refusal():
            model = _load_dry(spec, family, sources, ranks_on_node) if sources else None
        if dataset:
            with result.noting_refusal():
                _survey_rows(spec, dataset, model, result, decode)
    return result


def _load_dry(spec: RunSpec, family: Family, sources: ModelSources, ranks_on_node: int) -> LoadedModel | None:
    """The run's own loader, so that it refuses what the run would."""
    dtype = getattr(torch, spec.execution.dtype_on(is_gpu=spec.execution.device != "cpu"))
    placement = Placement(torch.device("meta"), dtype, Replica(replica_size(spec.execution, ranks_on_node)))
    if model := family.load_dry(spec, sources, placement):
        display.show_details(model.details | {"dtype": placement.dtype_name})
    return model


def _survey_rows(spec: RunSpec, dataset: Dataset, model: LoadedModel | None, result: Survey, decode: bool) -> None:
    if model:
        options = model.prompter.media_options
    else:
        options = MediaOptions.of(spec.view, spec.view.audio_sampling_rate if spec.view.include_audio else None)
    kept = (group._replace(indices=askable_rows(dataset, group, result.findings)) for group in dataset.groups)
    groups = [group for group in kept if group.indices]
    result.figures["rows"] = f"{len(dataset):,}"
    require_openable_clips(spec, dataset)
    clips = open_clips(spec, options, dataset, groups, result.findings, decode)
    result.figures |= _clip_figures(spec, len(dataset.clips), clips, hears=bool(options.sampling_rate))
    if model and (lengths := count_prompt_tokens(model.prompter, dataset, clips, result.findings)):
        result.figures["prompt tokens"] = f"about {sum(lengths):,}; {_spread(lengths)} a row"
        result.figures["memory a rank"] = _memory(model, max(lengths) + spec.sampling.max_new_tokens)


def _clip_figures(spec: RunSpec, named: int, clips: list[Opened], hears: bool) -> dict[str, str]:
    outlines = [clip.outline for clip in clips if clip.outline]
    if not outlines:
        return {"clips": f"{named:,}"}
    frames = [len(outline.steady_indices) for outline in outlines]
    silent, capped = sum(not outline.samples for outline in outlines), frames.count(spec.view.max_video_frames)
    of_sound = f", {silent:,} of them without sound" if hears else ""
    of_cap = f", {capped:,} at max_video_frames" if capped else ""
    return {
        "clips": f"{named:,}; {len(outlines):,} opened{of_sound}",
        "frames": f"{sum(frames):,}; {_spread(frames)} a clip{of_cap}",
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
