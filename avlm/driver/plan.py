"""What the ranks agree on before any model is loaded: each run's work, and which runs answer clips together."""

import json
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

from avlm.checkpoints.fingerprint import fingerprint
from avlm.checkpoints.watch import Watch
from avlm.config.spec import RunSpec
from avlm.console import RunWarning
from avlm.data.dataset import Dataset
from avlm.driver.failures import Failures
from avlm.driver.inputs import Inputs
from avlm.driver.job_leader import JobLeader
from avlm.driver.placement import in_dtype
from avlm.driver.team import Team
from avlm.errors import RefusedError
from avlm.families.family import Family
from avlm.families.loaded import Placement
from avlm.families.sources import ModelSources
from avlm.media.clip import MediaOptions
from avlm.runs import lock
from avlm.runs.claims import WorkList, align, share_crashes
from avlm.runs.info import RunInfo


@dataclass(eq=False)
class Run:
    """A run of the job, as one rank has it open."""

    number: int
    spec: RunSpec
    family: Family
    dataset: Dataset
    sources: ModelSources
    watch: Watch
    warnings: list[RunWarning]
    load_key: str
    folder: Path  # pinned
    work: WorkList
    info: RunInfo

    @classmethod
    def of(cls, number: int, inputs: Inputs, info: RunInfo, folder: Path, work: WorkList) -> "Run":
        spec, family, dataset, sources, watch, warnings = inputs
        assert dataset and sources and watch
        load_key = family.load_key(spec, sources)
        return cls(number, spec, family, dataset, sources, watch, warnings, load_key, folder, work, info)

    @property
    def model(self) -> Hashable:
        return self.load_key, self.sources.adapter

    def reading_model(self) -> AbstractContextManager[None]:
        """Hours may have passed since the plan, in which a chmod or a hard link does no harm."""
        self.watch.renew(self._require_same_model)
        return self.watch.loading()

    def _require_same_model(self) -> None:
        folders = (self.sources.checkpoint.folder, self.sources.adapter, self.sources.shown_like)
        if gone := next((folder for folder in folders if folder and not folder.exists()), None):
            raise RefusedError(f"{gone} was deleted or moved after the job began")
        now = self.info.model_copy(update={"fingerprints": self.info.fingerprints | self.sources.fingerprints()})
        if changes := now.changes_since(self.info):
            raise RefusedError(f"{'; '.join(changes)} after the job began")


Bundle = list[Run]  # runs that share a load, a view and some clips. Their work lists are aligned


def lead(
    opened: Mapping[int, Inputs], leader: JobLeader, team: Team, failures: Failures, placement: Placement
) -> list[Bundle]:
    """Rank 0 reads what is left to do, and sends it to the others, since the journals are growing by then."""
    runs, keys, describe = [], team.store.keys, _Describer(placement)
    for number, inputs in opened.items():
        with failures.guard(number, inputs.warnings):
            info = describe(inputs)
            keys.set(f"info/{number}", info.model_dump_json().encode())
            runs.append(Run.of(number, inputs, info, *leader.enter(number, inputs, info)))
    unfinished = [run for run in runs if run.work.clips]
    load_crashes = leader.record_plan({run.number: run.model for run in unfinished})
    trusted, suspects = _set_suspects_apart(_bundles(unfinished), load_crashes)
    keys.set("trusted bundles", str(len(trusted)))
    bundles = trusted + suspects
    for place, bundle in enumerate(bundles):
        for run, work in zip(bundle, align([(run.work, run.dataset.groups) for run in bundle], place), strict=True):
            run.work = work
            keys.set(f"work/{run.number}", work.pack())
    keys.set("bundles", json.dumps([[run.number for run in bundle] for bundle in bundles]))
    return bundles


def join(
    opened: Mapping[int, Inputs], team: Team, failures: Failures, placement: Placement, resources: ExitStack
) -> list[Bundle]:
    """The other ranks get the same bundles, less any run that they can't open. That has then failed for all."""
    describe, infos = _Describer(placement), {}
    for number, inputs in opened.items():  # while rank 0 does the same
        with failures.guard(number):
            infos[number] = describe(inputs)
    numbers = json.loads(team.receive("bundles"))
    bundles: list[Bundle] = [[] for _ in numbers]
    for bundle, members in zip(bundles, numbers, strict=True):
        for number in filter(infos.__contains__, members):
            inputs, theirs = opened[number], RunInfo.model_validate_json(team.receive(f"info/{number}"))
            with failures.guard(number):
                if changes := infos[number].changes_since(theirs):
                    raise RefusedError(f"this rank doesn't see what rank 0 sees: {'; '.join(changes)}")
                folder = resources.enter_context(lock.pin(inputs.spec.run_dir))
                work = WorkList.unpack(team.receive(f"work/{number}"))
                bundle.append(Run.of(number, inputs, infos[number], folder, work))
    return [bundle for bundle in bundles if bundle]


class _Describer:
    """Gives a run's record. Files that several runs share, such as their base, are fingerprinted once."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._fingerprint = cache(fingerprint)
        self._arithmetic: dict[str, str | None] = {}  # by load

    def __call__(self, inputs: Inputs) -> RunInfo:
        spec, family, dataset, sources, watch, _ = inputs
        assert dataset and sources and watch
        placement = in_dtype(self._placement, spec.execution)
        with watch.loading():  # the checks have read some of these files already
            fingerprints = sources.fingerprints(self._fingerprint)
            if (load := family.load_key(spec, sources)) not in self._arithmetic:
                self._arithmetic[load] = family.arithmetic(spec, sources, placement)
        dtype, arithmetic = placement.dtype_name, self._arithmetic[load]
        return RunInfo.describe(spec, dataset, fingerprints, dtype, placement.replica.size, arithmetic)


def _set_suspects_apart(bundles: list[Bundle], load_crashes: Mapping[int, int]) -> tuple[list[Bundle], list[Bundle]]:
    """The trusted runs, and those that may use up the restarts, with the likeliest last.

    Whatever crashed while answering casts doubt on its model, and whatever crashed while loading on its base. Each
    model whose load crashed is loaded alone, since the rank that died may have taken a busy neighbour with it.
    """
    runs = [run for bundle in bundles for run in bundle]
    crashing = {run for run in runs if any(count > 1 for count in run.work.crashes.values())}
    crashing_models, models = {run.model for run in crashing}, [run.model for run in runs]
    base_crashes = Counter(key for key, _ in {(run.load_key, run.model) for run in runs if load_crashes[run.number]})

    def doubt(run: Run) -> tuple[int, ...]:
        own, base = load_crashes[run.number], base_crashes[run.load_key]
        in_answers = (run.model in crashing_models) + (run in crashing)
        # One death may have been a kill from outside, so it weighs less than any crash that was repeated.
        return own > 1, base > 1, in_answers, own, base, models.index(run.model) if own else 0

    doubts = {run: doubt(run) for run in runs}
    for bundle in bundles:
        shared = share_crashes([(run.work, run.dataset.groups) for run in bundle], [run.model for run in bundle])
        for run, work in zip(bundle, shared, strict=True):
            run.work = work
    trusted: list[Bundle] = []
    suspects: list[Bundle] = []
    for level, bundle in product(sorted(set(doubts.values())), bundles):
        if part := [run for run in bundle if doubts[run] == level]:
            (suspects if any(level) else trusted).append(part)
    return trusted, suspects


def _bundles(runs: list[Run]) -> list[Bundle]:
    """In the job's order, but those of one load together, so that it is loaded once."""
    by_load: dict[str, list[tuple[MediaOptions, set[object], Bundle]]] = {}
    for run in runs:
        view, clips = run.spec.view, {run.dataset.groups[number].media for number in run.work.own_clips} - {()}
        options = MediaOptions.of(view, view.audio_sampling_rate if view.include_audio else None)
        found = by_load.setdefault(run.load_key, [])
        for their_options, their_clips, bundle in found:
            if their_options == options and not their_clips.isdisjoint(clips):
                their_clips |= clips
                bundle.append(run)
                break
        else:
            found.append((options, set(clips), [run]))

    adapters = [run.sources.adapter for run in runs]

    def turn_order(run: Run) -> tuple[int, int]:
        """The first turn fills a block, so it goes to a run with most clips. An adapter's runs follow each other."""
        return -len(run.work.clips), adapters.index(run.sources.adapter)

    return [sorted(bundle, key=turn_order) for found in by_load.values() for _, _, bundle in found]
