"""Keeps clips decoded and prompted ahead of the engine, and turns what comes back into records."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from dataclasses import dataclass, field

from avlm.data.dataset import Dataset
from avlm.data.rows import Row
from avlm.engine.jobs import ClipJob, Key, Outcome
from avlm.errors import RowError, describe
from avlm.families.prompter import Prompter
from avlm.media.clip import Clip
from avlm.media.pool import DecodePool
from avlm.runs.claims import Claim, Claims
from avlm.runs.crash_log import MAX_CRASHES, CrashLog
from avlm.runs.records import Answer, Record, Shown, make_record
from avlm.runs.summary import Phases


@dataclass
class _Prepared:
    claim: Claim
    job: ClipJob | None = None
    shown: list[tuple[Row, Shown]] = field(default_factory=list)
    failures: list[Record] = field(default_factory=list)
    decode_seconds: float = 0


class ClipFeed:
    """The engine's feed. Every row of a claimed clip reaches `save` exactly once."""

    def __init__(
        self,
        claims: Claims,
        save: Callable[[Record], None],
        crash_log: CrashLog,
        dataset: Dataset,
        decoders: DecodePool,
        prompter: Prompter,
        phases: Phases,
    ) -> None:
        self._claims, self._save, self._crash_log = claims, save, crash_log
        self._dataset, self._decoders, self._prompter, self._phases = dataset, decoders, prompter, phases
        self._options = prompter.media_options
        self._threads = ThreadPoolExecutor(decoders.size, "feed")
        self._ahead: list[Future[_Prepared]] = []
        self._rows_in_engine: dict[Key, tuple[Row, Shown, Claim]] = {}
        self._clips_in_engine: dict[int, int] = {}  # rows left, by clip number
        self._engine_is_reserved = self._holds_a_retry = False

    def take(self, wait: bool) -> ClipJob | None:
        if self._engine_is_reserved and not wait:
            return None
        while self._top_up(needed_now=True):
            if wait:
                with self._phases.measure("wait_for_clips"):
                    wait_for(self._ahead, return_when=FIRST_COMPLETED)
            ready = next((future for future in self._ahead if future.done()), None)
            if ready is None or (self._runs_alone(ready.result().claim) and not wait):
                return None
            self._ahead.remove(ready)
            if job := self._hand_over(ready.result()):
                self._top_up(needed_now=False)
                return job
        return None

    def finish(self, outcome: Outcome) -> None:
        row, shown, claim = self._rows_in_engine.pop(outcome.key)
        if outcome.error is not None:
            self._save(make_record(row, shown, error=outcome.error))
        else:
            text = self._prompter.text(outcome.tokens)
            answer = Answer(text, outcome.finish_reason, len(outcome.tokens), shown.opens_thought)
            self._save(make_record(row, shown, answer))
        self._clips_in_engine[claim.number] -= 1
        if not self._clips_in_engine[claim.number]:
            del self._clips_in_engine[claim.number]
            self._release(claim)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _runs_alone(self, claim: Claim) -> bool:
        """So that no other clip affects its rounding, or shares the blame if it crashes the rank again."""
        return self._prompter.spec.execution.reproducible or claim.crashes > 0

    def _top_up(self, needed_now: bool) -> bool:
        # Clips that were in a crash are claimed first, so nothing else is in this process while one is.
        while len(self._ahead) < self._decoders.size and not self._holds_a_retry:
            claim = self._claims.take(len(self._ahead), needed_now and not self._ahead)
            if claim is None:
                break
            self._holds_a_retry = claim.crashes > 0
            self._crash_log.entered(claim.number)
            self._ahead.append(self._threads.submit(self._prepare, claim))
        return bool(self._ahead)

    def _hand_over(self, prepared: _Prepared) -> ClipJob | None:
        claim = prepared.claim
        self._phases.add("decode_in_workers", prepared.decode_seconds)
        for record in prepared.failures:
            self._save(record)
        if prepared.job:
            self._rows_in_engine.update((row.index, (row, shown, claim)) for row, shown in prepared.shown)
            self._clips_in_engine[claim.number] = len(prepared.shown)
            self._engine_is_reserved = self._runs_alone(claim)
        else:
            self._release(claim)
        return prepared.job

    def _release(self, claim: Claim) -> None:
        self._crash_log.left(claim.number)
        self._holds_a_retry = False

    def _prepare(self, claim: Claim) -> _Prepared:
        prepared = _Prepared(claim)
        rows = [self._dataset.row(index) for index in claim.indices]
        prepared.failures = [make_record(row, error=row.problem) for row in rows if row.problem]
        rows = [row for row in rows if not row.problem]
        try:
            if claim.crashes >= MAX_CRASHES:
                raise RowError(f"{claim.path}: the rank crashed {claim.crashes} times while answering about this clip")
            started = time.monotonic()
            clip = self._decoders.read(claim.path, self._options) if rows and claim.path else None
            prepared.decode_seconds = time.monotonic() - started
            with self._prompter.lock:
                self._prompt(rows, clip, prepared)
        except Exception as error:
            prepared.failures += [make_record(row, error=describe(error)) for row in rows]
        return prepared

    def _prompt(self, rows: list[Row], clip: Clip | None, prepared: _Prepared) -> None:
        prompts = self._prompter.for_clip(clip)
        frame_indices, used_audio = (clip.frame_indices, clip.sound is not None) if clip else ([], False)
        requests = []
        for row in rows:
            try:
                request, messages, opens_thought = prompts.prompt(row)
            except Exception as error:
                prepared.failures.append(make_record(row, error=describe(error)))
            else:
                requests.append(request)
                shown = Shown(messages, len(request.tokens), frame_indices, used_audio, opens_thought)
                prepared.shown.append((row, shown))
        prepared.job = ClipJob(requests, prompts.media) if requests else None
