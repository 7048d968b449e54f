"""The model in a replica's memory: loaded once for all the runs that can share it, and made each one's in turn.

A replica's first rank decides, and tells the others each step through the team's store. All of them then take the
step, and learn whether all succeeded, so that they never go on with shares of different models.
"""

import gc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from avlm.driver.failures import Failures
from avlm.driver.placement import in_dtype
from avlm.driver.plan import Run
from avlm.driver.team import Team
from avlm.engine.jobs import Engine
from avlm.families.loaded import LoadedModel, Loader, Placement
from avlm.runs.crash_log import marking_load
from avlm.runs.summary import Phases

_PREPARE, _TURN, _END = "prepare", "turn", "end"


class ModelHolder:
    """One rank's share of it. A step that fails gives None or False, and its run has then failed."""

    def __init__(
        self,
        runs: Sequence[Run],
        placement: Placement,
        team: Team,
        failures: Failures,
        phases: Phases,
        loader: Loader | None,
    ) -> None:
        """`loader` stands in for each run's own."""
        self._runs: Mapping[int, Run] = {run.number: run for run in runs}
        self._placement, self._team, self._failures, self._phases = placement, team, failures, phases
        self._replica, self._loader = placement.replica, loader
        name = f"replica {team.rank // self._replica.size}"
        self._steps = (f"{name}/{number}" for number in itertools.count())
        self._orders = (f"{name}/order {number}" for number in itertools.count())
        self._has_loaded = False
        self._unload()

    def _unload(self) -> None:
        self._load_key: str | None = None
        self._models: dict[int, LoadedModel] = {}  # by run
        self._applied: int | None = None
        self._engine: Engine | None = None
        self._serve: Callable[[], None] | None = None

    def prepare(self, run: Run) -> LoadedModel | None:
        """The run's model, checked but not yet applied. If it needs another load, earlier ones are no longer valid."""
        if run.number not in self._models:
            self._order(_PREPARE, run.number)
            self._prepare(run.number)
        return self._models.get(run.number)

    @property
    def engine_description(self) -> str:
        assert self._engine
        return self._engine.description

    @contextmanager
    def turn(self, run: Run) -> Iterator[Engine | None]:
        """The engine, with the weights of a run that was prepared."""
        self._order(_TURN, run.number)
        if not self._apply(run.number):
            yield None
            return
        with self._replica.turn():
            yield self._engine

    def follow(self, on_turn: Callable[[], None]) -> None:
        """A replica's other ranks only lend their share of the layers to its first."""
        for order in self._orders:
            action, number = self._team.receive(order).decode().split()
            if action == _END:
                return
            if action == _PREPARE:
                self._prepare(int(number))
            elif self._apply(int(number)):
                assert self._serve
                on_turn()
                self._serve()

    def close(self) -> None:
        self._order(_END, 0)

    def _order(self, action: str, number: int) -> None:
        if self._replica.size > 1 and self._replica.rank == 0:
            self._team.store.keys.set(next(self._orders), f"{action} {number}")

    def _prepare(self, number: int) -> None:
        run = self._runs.get(number)
        if not self._all_succeed(number, "load", self._describe_or_load):
            self._models.pop(number, None)
            if self._engine is None and self._serve is None:
                self._unload()
        elif run and run.load_key != self._load_key:
            if self._all_succeed(number, "warm_up", self._start):
                self._load_key, self._applied = run.load_key, number
            else:
                self._unload()

    def _describe_or_load(self, run: Run) -> None:
        with run.reading_model():
            self._models[run.number] = self._variant(run) if run.load_key == self._load_key else self._load(run)

    def _variant(self, run: Run) -> LoadedModel:
        variant = next(iter(self._models.values())).variant
        assert variant, "a loader of several runs gives their variants"
        return variant(run.spec, run.sources)

    def _load(self, run: Run) -> LoadedModel:
        if self._has_loaded:
            self._unload()
            gc.collect()  # a GPU has room for one model
            torch.cuda.empty_cache()
        self._has_loaded = True
        adapters = {other.sources.adapter for other in self._runs.values() if other.load_key == run.load_key}
        placement = replace(in_dtype(self._placement, run.spec.execution), changes_adapter=len(adapters) > 1)
        return (self._loader or run.family.load)(run.spec, run.sources, placement)

    def _start(self, run: Run) -> None:
        model = self._models[run.number]
        if self._replica.rank == 0:
            self._engine = model.start_engine()
        else:
            assert model.start_follower, "settings refuse to split a model that can't be split"
            self._serve = model.start_follower()

    def _apply(self, number: int) -> bool:
        if self._applied != number:
            self._applied = number if self._all_succeed(number, "change_weights", self._apply_watched) else None
        return self._applied == number

    def _apply_watched(self, run: Run) -> None:
        with run.reading_model():
            self._models[run.number].apply()

    def _all_succeed(self, number: int, phase: str, work: Callable[[Run], None]) -> bool:
        """Returns once the whole replica has tried. A replica that is slow holds up no other."""
        is_done, step = False, next(self._steps)
        with self._phases.measure(phase):
            if run := self._runs.get(number):  # else this rank could not open it
                mark = marking_load(run.folder, self._team.rank) if self._failures.is_sweep else nullcontext()
                with self._failures.guard(number, run.warnings), mark:
                    work(run)
                    is_done = True
            if self._replica.size == 1:
                return is_done
            self._team.add(f"{step}/failed", int(not is_done))
            self._team.gather(step, self._replica.size)
        return not self._team.add(f"{step}/failed", 0)
