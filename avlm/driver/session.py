"""One rank's way from its inputs to its journal and, on rank 0, to the predictions."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from avlm.config.spec import RunSpec
from avlm.console import collect_warnings
from avlm.driver import display
from avlm.driver.false_start import FalseStart
from avlm.driver.feed import ClipFeed
from avlm.driver.inputs import Inputs
from avlm.driver.leader import Leader, with_recorded_settings
from avlm.driver.placement import choose_placement
from avlm.driver.team import Team
from avlm.errors import RefusedError
from avlm.families.loaded import LoadedModel, Loader
from avlm.media.pool import DecodePool, default_worker_count
from avlm.progress import Progress
from avlm.runs import lock
from avlm.runs.claims import Claims, WorkList
from avlm.runs.crash_log import CrashLog
from avlm.runs.heartbeat import HeartbeatFile
from avlm.runs.info import RunInfo
from avlm.runs.journal import Journal
from avlm.runs.records import Record
from avlm.runs.summary import Phases, Summary


class Session:
    """One rank's part in one attempt. Making one plans the work; `resources` are closed when it ends."""

    def __init__(
        self, spec: RunSpec, team: Team, resources: ExitStack, preflight: Callable[[RunSpec], Inputs], load: Loader
    ) -> None:
        self._team, self._keep, self._load = team, resources.enter_context, load
        self._warnings = self._keep(collect_warnings())
        self._warnings += spec.warnings
        self._phases = Phases()
        with self._phases.measure("plan"):
            self._placement = choose_placement(spec.execution, team.place, team.meet)
            self._keep(closing(self._placement.replica))
            self._spec, dataset, sources, watch = inputs = preflight(with_recorded_settings(spec, team.place))
            assert dataset and sources and watch
            self._dataset, self._sources, self._watch = dataset, sources, watch
            self._leader, self._work = self._agree_on_the_work(inputs)

    def run(self) -> Summary | None:
        team, leader = self._team, self._leader
        if self._placement.replica.rank > 0:
            self._follow()
            return None
        details = self._start_model() if self._work.clips else {}
        if leader:
            self._keep(leader.attempt(details, self._phases))
            team.store.keys.set("open", "")
            progress = Progress("answering", len(self._dataset), "rows", done=leader.rows_before)
            team.monitor.on_progress = lambda rows: progress.show(leader.rows_before + rows)
        team.receive("open")

        with progress if leader else ExitStack(), self._phases.measure("answer"):
            team.add("finished clips", self._answer() if self._work.clips else 0)
            self._heartbeat.announce("waiting")
            if not leader:
                return None
            team.wait_until(lambda: team.add("finished clips", 0) == len(self._work.clips))
            team.monitor.on_progress = None
        self._heartbeat.announce("merging")
        return leader.merge(patient=team.size > team.place.local_ranks)

    def _agree_on_the_work(self, inputs: Inputs) -> tuple[Leader | None, WorkList]:
        spec, team, dataset = self._spec, self._team, self._dataset
        dtype, replica_size = self._placement.dtype_name, self._placement.replica.size
        info = RunInfo.describe(spec, dataset, self._sources.fingerprints(), dtype, replica_size)
        if not team.leads:
            if changes := info.changes_since(RunInfo.model_validate_json(team.receive("info"))):
                raise RefusedError(f"this rank doesn't see what rank 0 sees: {'; '.join(changes)}")
            self._enter_folder(self._keep(lock.pin(spec.run_dir)))
            return None, WorkList.unpack(team.receive("work"))
        locked = self._keep(lock.hold(spec.run_dir))
        self._enter_folder(locked.pinned)
        leader = Leader(inputs, team.place, locked, info, self._warnings)
        team.store.keys.set("info", info.model_dump_json().encode())
        team.store.keys.set("work", leader.work.pack())
        return leader, leader.work

    def _enter_folder(self, pinned: Path) -> None:
        self._run_dir = pinned
        self._heartbeat = self._keep(HeartbeatFile(pinned, self._team.rank))

    def _follow(self) -> None:
        """A replica's other ranks only lend their share of the layers to its first."""
        if self._work.clips:
            follow = self._load_as_fingerprinted().follow
            assert follow is not None, "settings refuse to split a model that can't be split"
            self._heartbeat.announce("answering")
            follow()

    def _load_as_fingerprinted(self) -> LoadedModel:
        """Returns once the whole replica has the model. A replica that loads slowly holds up no other."""
        with self._watch.loading():
            model = self._load(self._spec, self._sources, self._placement)
        size = self._placement.replica.size
        self._team.gather(f"loaded/{self._team.rank // size}", size)
        return model

    def _start_model(self) -> dict[str, str]:
        spec, device = self._spec, self._placement.device
        replicas = self._team.place.local_ranks // self._placement.replica.size
        workers = spec.execution.decode_workers or default_worker_count(device.type == "cuda", replicas)
        self._decoders = self._keep(closing(DecodePool(workers, spec.execution.decode_timeout_seconds)))
        with self._phases.measure("load"):
            self._model = self._load_as_fingerprinted()
        with self._phases.measure("warm_up"):
            self._engine = self._model.start_engine()
        details = self._model.details | {
            "engine": self._engine.description,
            "each rank": f"{device.type}, {self._placement.dtype_name}, decode_workers {workers}",
        }
        display.show_details(details)
        return details

    def _answer(self) -> int:
        """Answers clips until none is left to claim, and returns how many that was."""
        spec, team, groups = self._spec, self._team, self._dataset.groups
        replicas = team.size // self._placement.replica.size
        claims = Claims(self._work, groups, partial(team.add, "ticket"), replicas, spec.execution.reproducible)
        log, prompter = display.RowLog(len(self._dataset)), self._model.prompter
        false_start = FalseStart(self._work, groups, partial(team.add, "failed first rows"))

        def save(record: Record) -> None:
            if not self._work.answered[record["index"]]:
                journal.append(record)
                team.monitor.rows_saved = self._heartbeat.beat.rows = team.monitor.rows_saved + 1
                log.show(record)
                if self._leader:
                    self._leader.watch_folder()
                if record["error"] is not None:
                    false_start.note_failure(record["index"], record["error"])

        self._heartbeat.announce("answering")
        team.monitor.is_answering = True
        with (
            closing(Journal(self._run_dir, team.rank)) as journal,
            CrashLog(self._run_dir, team.rank) as crash_log,
            closing(ClipFeed(claims, save, crash_log, self._dataset, self._decoders, prompter, self._phases)) as feed,
        ):
            for outcome in self._engine.answer(feed):
                feed.finish(outcome)
                team.leave_if_ended()
        team.monitor.is_answering = False
        return claims.count
