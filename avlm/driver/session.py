"""One rank's way from its inputs to its journals and, on rank 0, to the predictions."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from avlm.driver import display, plan
from avlm.driver.blocks import Block, Readers, Turn, Viewer, held_bytes_budget
from avlm.driver.failures import Failures
from avlm.driver.false_start import FalseStart
from avlm.driver.feed import ClipFeed, media_bytes_budget
from avlm.driver.fitness import require_fit_nodes
from avlm.driver.holder import ModelHolder
from avlm.driver.inputs import Inputs
from avlm.driver.job_leader import JobLeader, Notes
from avlm.driver.leader import with_recorded_settings
from avlm.driver.placement import choose_placement
from avlm.driver.plan import Bundle, Run
from avlm.driver.team import Team
from avlm.families.loaded import LoadedModel, Loader
from avlm.media.nvdec.lanes import Lanes
from avlm.media.pool import default_worker_count, lane_count
from avlm.progress import Progress
from avlm.runs import lock
from avlm.runs.claims import Tickets
from avlm.runs.crash_log import CrashLog
from avlm.runs.heartbeat import HeartbeatFile
from avlm.runs.job import JobSpec
from avlm.runs.journal import Journal
from avlm.runs.records import Record
from avlm.runs.summary import Phases, Summary

OpenJob = Callable[[JobSpec, Any], dict[int, Inputs]]  # also takes `Failures.guard`


class Session:
    """One rank's part in one attempt. Making one plans the work; `resources` are closed when it ends."""

    def __init__(
        self, job: JobSpec, team: Team, resources: ExitStack, open_job: OpenJob, loader: Loader | None
    ) -> None:
        self._job, self._team, self._keep = job, team, resources.enter_context
        self._phases, self._failures, self._log = Phases(), Failures(job, team), display.RowLog()
        self._leader: JobLeader | None = None
        self._in_turn: Run | None = None
        self._lanes: Lanes | None = None
        with self._phases.measure("plan"):
            self._placement = placement = choose_placement(job.common.execution, team.place, team.meet)
            self._keep(closing(placement.replica))
            opened = open_job(job.with_each(partial(with_recorded_settings, place=team.place)), self._failures.guard)
            if team.leads:
                self._failures.refuse_unless_checked()
            require_fit_nodes(opened.values(), job.folder, placement, team)
            if team.leads:
                locked = self._keep(lock.hold(job.folder))
                self._heartbeat = self._keep(HeartbeatFile(locked.pinned, team.rank))
                self._leader = self._keep(JobLeader(job, team, self._failures, locked, self._phases))
                self._bundles = plan.lead(opened, self._leader, team, self._failures, placement)
            else:
                self._bundles = plan.join(opened, team, self._failures, placement, resources)
                self._heartbeat = self._keep(HeartbeatFile(self._keep(lock.pin(job.folder)), team.rank))
        runs = [run for bundle in self._bundles for run in bundle]
        self._holder = self._keep(closing(ModelHolder(runs, placement, team, self._failures, self._phases, loader)))
        self._replicas_here = max(1, team.place.local_ranks // placement.replica.size)

    def run(self) -> Summary | None:
        team, leader = self._team, self._leader
        if self._placement.replica.rank > 0:
            self._holder.follow(on_turn=partial(self._heartbeat.announce, "answering"))
            return None
        if self._bundles:
            self._start(self._bundles[0][0])
        if leader:
            leader.begin()
            team.store.keys.set("open", "")
            progress = Progress("answering", leader.rows, "rows", done=leader.rows_before)
            team.monitor.on_progress = lambda rows: progress.show(
                leader.rows_before + rows, self._cell_progress(leader)
            )
        team.receive("open")

        with progress if leader else ExitStack(), self._phases.measure("answer"):
            self._heartbeat.announce("answering")
            for place, bundle in enumerate(self._bundles):
                if bundle[0].work.bundle >= int(team.receive("trusted bundles")):
                    self._wait_for_turn_of(bundle, after=self._bundles[:place])
                self._answer(bundle)
                if leader and bundle is not self._bundles[-1]:
                    leader.merge_answered()
            self._heartbeat.announce("waiting")
            if not leader:
                return None
            team.wait_until(partial(leader.are_answered, range(len(self._job.runs))))
            team.monitor.on_progress = None
        self._heartbeat.announce("merging")
        leader.merge_answered()
        return replace(leader.summary(), clips_decoded_on_gpu=self._lanes.clips if self._lanes else 0)

    def _start(self, first: Run) -> None:
        """The decode workers start first, so that they get ready while the model loads."""
        execution, on_gpu = first.spec.execution, self._placement.device.type == "cuda"
        workers = execution.decode_workers or default_worker_count(on_gpu, self._replicas_here)
        gpu = self._placement.device.index if on_gpu else None
        # NVDEC may pass over damage that the CPU doesn't, and then it matters which of them was free.
        must_repeat = any(run.spec.execution.reproducible for bundle in self._bundles for run in bundle)
        lanes = lane_count(workers, self._replicas_here) if execution.gpu_decoding and not must_repeat else None
        self._readers = self._keep(closing(Readers(workers, execution.decode_timeout_seconds, gpu, lanes)))
        self._lanes = self._readers.pool.lanes
        if model := self._prepare(first):
            details = self._details(first, model)
            display.show_details({key: details[key] for key in ("engine", "each rank")} if self._job.sweep else details)

    def _prepare(self, run: Run) -> LoadedModel | None:
        """None if the run has failed, here or on another rank."""
        model = None if self._failures.cause(run.number) else self._holder.prepare(run)
        if model:
            notes = Notes(details=self._details(run, model), warnings=run.warnings)
            self._team.store.keys.compare_set(f"notes/{run.number}", "", notes.model_dump_json().encode())
        return model

    def _details(self, run: Run, model: LoadedModel) -> dict[str, str]:
        device = self._placement.device.type
        dtype = run.spec.execution.dtype_on(device == "cuda")
        each_rank = f"{device}, {dtype}, decode_workers {self._readers.workers}"
        if lanes := self._lanes:
            each_rank += f", no NVDEC ({lanes.problem})" if lanes.problem else " and NVDEC"
        return model.details | {"engine": self._holder.engine_description, "each rank": each_rank}

    def _cell_progress(self, leader: JobLeader) -> str:
        if not self._job.sweep or not (run := self._in_turn):
            return ""
        rows = leader.rows_before_in(run.number) + self._team.monitor.rows_of(run.number)
        return f"{self._job.cell_names[run.number]} has {rows:,}/{len(run.dataset):,}"

    def _wait_for_turn_of(self, suspect: Bundle, after: list[Bundle]) -> None:
        """A replica that ran ahead to it could end every attempt before the others have answered their last clips."""
        key = f"may begin/{suspect[0].work.bundle}"
        if leader := self._leader:
            self._team.wait_until(partial(leader.are_answered, [run.number for bundle in after for run in bundle]))
            leader.merge_answered()
            self._team.store.keys.set(key, "")
        self._team.receive(key)

    def _answer(self, bundle: Bundle) -> None:
        """Answers blocks of clips until none is left to claim. A replica that comes too late for any loads nothing."""
        add = partial(self._team.add, f"ticket/{bundle[0].work.bundle}")
        tickets = Tickets(len(bundle[0].work.clips), add, self._team.size // self._placement.replica.size)
        while ready := self._ready_for(tickets.next_place(), bundle):
            block = Block(tickets, held_bytes_budget(self._replicas_here), is_shared=len(ready) > 1)
            viewers = [Viewer(model.prompter.media_options, model.towers) for _, model in ready]
            for place, (run, model) in enumerate(ready):
                has_work = block.is_open or any(run.work.clips[claimed] is not None for claimed in block.places)
                if has_work and not self._failures.cause(run.number):
                    self._take_turn(run, model, block, viewers[place:])
                    block.is_open &= bool(self._failures.cause(run.number))

    def _ready_for(self, place: int, bundle: Bundle) -> list[tuple[Run, LoadedModel]]:
        """The runs that have work there or later."""
        return [(run, model) for run in bundle if run.work.last_place() >= place and (model := self._prepare(run))]

    def _take_turn(self, run: Run, model: LoadedModel, block: Block, viewers: list[Viewer]) -> None:
        team, failures, number = self._team, self._failures, run.number
        claim_at = partial(run.work.claim, groups=run.dataset.groups, whole_clips=run.spec.execution.reproducible)
        turn = Turn(block, self._readers, claim_at, run.work.last_place(), partial(failures.cause, number), viewers)
        self._in_turn = run
        with ExitStack() as held:
            feed = None
            with failures.guard(number):
                journal = held.enter_context(closing(Journal(run.folder, team.rank)))
                crash_log = held.enter_context(CrashLog(run.folder, team.rank))
                save, budget = self._saver(run, journal), media_bytes_budget(self._replicas_here)
                feed = ClipFeed(turn, save, crash_log, run.dataset, model.prompter, self._phases, budget)
                held.callback(feed.close)
            if feed and (engine := held.enter_context(self._holder.turn(run))):
                team.monitor.is_answering = True
                # Any other error that an engine lets out may have spoilt the device, so the rank starts again.
                with failures.guard(number, run.warnings, only=torch.OutOfMemoryError):
                    for outcome in engine.answer(feed):
                        feed.finish(outcome)
                        team.leave_if_ended()
                team.monitor.is_answering = False
        team.add(f"finished clips/{number}", turn.claims)

    def _saver(self, run: Run, journal: Journal) -> Callable[[Record], None]:
        team, rows = self._team, len(run.dataset)
        false_start = FalseStart(run.work, run.dataset.groups, partial(team.add, f"failed first rows/{run.number}"))

        def save(record: Record) -> None:
            if run.work.answered[record["index"]]:
                return
            journal.append(record)
            team.monitor.count_row(run.number)
            self._heartbeat.beat.rows = team.monitor.rows_saved
            self._log.show(record, rows)
            if self._leader:
                self._leader.watch()
            if record["error"] is not None:
                with self._failures.guard(run.number):
                    false_start.note_failure(record["index"], record["error"])

        return save
