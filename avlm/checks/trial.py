"""Runs a few rows through the fast engine and a reference, and keeps the logits of every step."""

import gc
import statistics
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch

from avlm.checks.agreement import Agreement, RowComparison, Trace, logit_distances, rounding_step
from avlm.checks.preflight import Preflight
from avlm.config.environment import RankEnvironment
from avlm.config.parallelism import wants_split
from avlm.config.spec import RunSpec
from avlm.console import say, warn
from avlm.data.dataset import Dataset
from avlm.data.rows import Row
from avlm.driver import display
from avlm.driver.fitness import uses_triton
from avlm.driver.placement import choose_placement
from avlm.engine.jobs import ClipJob, Key, ListFeed, Request
from avlm.engine.kernels.toolchain import require_triton
from avlm.engine.plain import PlainEngine
from avlm.errors import RefusedError, describe
from avlm.families.family import Family
from avlm.families.loaded import Placement
from avlm.media.clip import Clip
from avlm.media.pool import DecodePool

CLIPS, ROWS_A_CLIP, STEPS = 3, 4, 32
CLIPS_TRIED = 20
# Logits are compared along one greedy answer a row, which is too short for a budget.
_ONE_GREEDY_ANSWER = {
    "temperature": None, "top_k": None, "top_p": None, "samples": 1, "reasoning_budget": None, "reasoning_grace": 0,
    "choice_probs": False,
}  # fmt: skip


class _Sample(NamedTuple):
    clips: list[Clip]
    rows: list[Row]

    @property
    def has_sound(self) -> bool:
        return any(clip.sound is not None for clip in self.clips)


def compare_engines(spec: RunSpec, family: Family, reference: str) -> Agreement:
    """Each engine loads the model as a run would, and one after the other, since two copies may not fit."""
    if key := wants_split(spec.execution):
        raise RefusedError(
            f"{spec.cite(key)}: engines are compared on one rank, so unset it. "
            "A model or adapter that runs only when split can't be compared"
        )
    if spec.sampling.temperature or spec.sampling.reasoning_budget:
        say("note: engines are compared on greedy answers, with no reasoning_budget")
    spec = spec.with_values(**_ONE_GREEDY_ANSWER)
    with ExitStack() as resources:
        spec, _, dataset, sources, *_ = Preflight(resources, leave_out=["output", "rows", "resume"]).of(spec, family)
        assert dataset and sources
        spec = spec.with_values(max_new_tokens=min(spec.sampling.max_new_tokens, STEPS))
        fast = spec.with_values(engine="fast", trust_remote_code=False)
        placement = choose_placement(spec.execution, RankEnvironment(), meet=lambda *_: None)
        if (arithmetic := family.arithmetic(fast, sources, placement)) not in (None, "dequantised"):
            raise RefusedError(
                f"engine fast would compute in {arithmetic} and engine {reference} can't, so they needn't agree. Check "
                "the BF16 checkpoint, or run with --vary engine=fast,plain and see the difference in `avlm compare`"
            )
        device = placement.device
        if device.type == "cuda" and uses_triton(fast, family, sources):
            require_triton(device)  # before the reference's load too
        if reference == "megatron" and sources.megatron_adapter:
            # Megatron takes adapters that can't be merged, and would load and answer before that came out.
            family.load(fast, sources, Placement(torch.device("meta"), torch.float32))
        first = _Trial(spec.with_values(engine=reference, reproducible=False), family)
        samples = first.choose_samples(dataset)
        expected = first.answer(samples)
        noise, dtype = first.noise(samples, expected), first.placement.dtype
        del first
        gc.collect()
        torch.cuda.empty_cache()
        second = _Trial(fast, family)
        own, repeated = second.answer(samples), second.repeat(samples, expected)
        clips = [
            [_compare(dataset.line(at), own[at], repeated[at], expected[at]) for at in (row.index for row in rows)]
            for _, rows in samples
        ]
    return Agreement(clips, sum(sample.has_sound for sample in samples), dtype, noise)


def _compare(line: int, own: Trace, repeated: Trace, expected: Trace) -> RowComparison:
    if own.prompt.tolist() != expected.prompt.tolist():
        warn(f"line {line}: the prompts differ; fast's has {len(own.prompt):,} tokens to {len(expected.prompt):,}")
    same, same_first = list(own.tokens) == list(expected.tokens), own.tokens[0] == expected.tokens[0]
    return RowComparison(line, logit_distances(repeated, expected), own.text, expected.text, same, same_first)


def _scripted(job: ClipJob, answers: dict[Key, Trace]) -> ClipJob:
    def scripted(request: Request) -> Request:
        script = answers[request.key].tokens
        return replace(request, script=script, is_complete=lambda generated: len(generated) == len(script))

    return replace(job, requests=list(map(scripted, job.requests)))


def _nudged(job: ClipJob, step: float) -> ClipJob:
    random = torch.Generator().manual_seed(0)

    def nudged(value: torch.Tensor) -> torch.Tensor:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        return value * (1 + step * (torch.rand(value.shape, generator=random) - 0.5).sign())

    return replace(job, media={key: nudged(value) for key, value in job.media.items()})


class _Trial:
    """One engine on its own copy of the model."""

    def __init__(self, spec: RunSpec, family: Family) -> None:
        family.require_supported(spec)
        say(f"loading the model for engine {spec.execution.engine}")
        self._spec = spec
        self.placement = choose_placement(spec.execution, RankEnvironment(), meet=lambda *_: None)
        self._model = family.load(spec, family.inspect(spec), self.placement)
        logits: defaultdict[Key, list[torch.Tensor]] = defaultdict(list)
        self._logits = logits
        self._engine = self._model.start_engine(lambda index, step: logits[index].append(step.float().cpu().clone()))
        if spec.execution.engine == "fast" and isinstance(self._engine, PlainEngine):
            raise RefusedError("this model runs only on the plain engine, so there is nothing to compare")
        display.show_details(self._model.details | {"engine": self._engine.description})

    def choose_samples(self, dataset: Dataset) -> list[_Sample]:
        """From clips spread over the file, passing over what would fail. One has sound, if any that is tried has."""
        stride, samples = -(-len(dataset.groups) // CLIPS), list[_Sample]()
        spread = (group for offset in range(stride) for group in dataset.groups[offset::stride])
        options = self._model.prompter.media_options
        with closing(DecodePool(1, self._spec.execution.decode_timeout_seconds)) as pool:
            for media, indices in islice(spread, CLIPS_TRIED):
                rows = list(islice((row for row in map(dataset.row, indices) if not row.problem), ROWS_A_CLIP))
                if not rows:
                    continue
                try:
                    clips = [pool.read(medium.path, options.showing(medium)) for medium in media]
                    self._job(sample := _Sample(clips, rows))
                    if len(samples) < CLIPS or sample.has_sound:
                        samples = [*samples[: CLIPS - 1], sample]
                except Exception as error:
                    warn(f"passing over the clip of line {dataset.line(indices[0])}: {describe(error)}")
                if len(samples) == CLIPS and (not options.sampling_rate or any(kept.has_sound for kept in samples)):
                    break
        if not samples:
            raise RefusedError("none of the rows that were tried can be asked; `avlm check` lists the causes")
        return samples

    def answer(self, samples: Iterable[_Sample]) -> dict[Key, Trace]:
        return self._run(list(map(self._job, samples)))

    def repeat(self, samples: Iterable[_Sample], answers: dict[Key, Trace]) -> dict[Key, Trace]:
        """Made to give those answers. Left to itself, a deep model soon parts from them, and few steps compare."""
        return self._run([_scripted(self._job(sample), answers) for sample in samples])

    def noise(self, samples: Iterable[_Sample], answers: dict[Key, Trace]) -> float | None:
        """The median row's distance from itself, when every value of its media is moved as by rounding."""
        if not (step := rounding_step(self.placement.dtype, self._spec.execution.engine)):
            return None
        again = self._run([_nudged(_scripted(self._job(sample), answers), step) for sample in samples if sample.clips])
        medians = [statistics.median(logit_distances(again[index], answers[index])) for index in again]
        return statistics.median(medians) if medians else None

    def _job(self, sample: _Sample) -> ClipJob:
        prompts = self._model.prompter.for_clips(*sample.clips)
        return ClipJob([prompts.prompt(row).request for row in sample.rows], prompts.media)

    def _run(self, jobs: list[ClipJob]) -> dict[Key, Trace]:
        prompts = {request.key: request.tokens for job in jobs for request in job.requests}
        traces = {}
        for outcome in list(self._engine.answer(ListFeed(jobs))):
            if outcome.error is not None:
                raise RefusedError(f"engine {self._spec.execution.engine} failed row {outcome.key}: {outcome.error}")
            logits, text = self._logits.pop(outcome.key), self._model.prompter.text(outcome.tokens)
            if len(logits) > len(outcome.tokens) + 1:  # the fast engine takes one step more than an answer needs
                raise RefusedError("a clip had to start again, as after running out of memory; use fewer frames")
            steps = torch.stack(logits[: len(outcome.tokens)])
            traces[outcome.key] = Trace(prompts[outcome.key], outcome.tokens, text, steps)
        return traces
