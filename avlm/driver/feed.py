"""Keeps clips decoded and prompted ahead of the engine, and turns what comes back into records."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future
from concurrent.futures import wait as wait_for
from dataclasses import dataclass, field

from avlm.config import memory
from avlm.data.dataset import Dataset
from avlm.data.rows import Row
from avlm.driver.answers import AskedRow
from avlm.driver.blocks import Turn
from avlm.engine.jobs import ClipJob, Features, Key, Outcome
from avlm.errors import RowError, describe
from avlm.families.prompter import Prompter
from avlm.media.clip import Clip
from avlm.runs.claims import Claim
from avlm.runs.crash_log import MAX_CRASHES, CrashLog
from avlm.runs.records import Record, Shown, make_record
from avlm.runs.summary import Phases

MAX_MEDIA_BYTES = 24 << 30


def media_bytes_budget(replicas_on_node: int) -> int:
    """Of host memory. An engine keeps a clip's frames until its last row ends, in case it must start again."""
    return min(MAX_MEDIA_BYTES, memory.total_bytes() // replicas_on_node // 5)


@dataclass
class _Prepared:
    claim: Claim
    job: ClipJob | None = None
    asked: list[AskedRow] = field(default_factory=list)
    failures: list[Record] = field(default_factory=list)
    media_bytes: int = 0
    decode_seconds: float = 0
    is_from_gpu: bool = False


class ClipFeed:
    """The engine's feed. Every row of a claimed clip reaches `save` exactly once."""

    def __init__(
        self,
        turn: Turn,
        save: Callable[[Record], None],
        crash_log: CrashLog,
        dataset: Dataset,
        prompter: Prompter,
        phases: Phases,
        media_budget: int,
    ) -> None:
        self._turn, self._save, self._crash_log = turn, save, crash_log
        self._dataset, self._prompter, self._phases = dataset, prompter, phases
        self._ahead: list[Future[_Prepared]] = []
        self._rows_in_engine: dict[Key, tuple[AskedRow, Claim]] = {}
        self._clips_in_engine: dict[int, int] = {}  # rows left, by clip number
        self._media_bytes: dict[int, int] = {}  # of those clips
        self._spare_bytes, self._largest_bytes = media_budget, 0
        self._engine_is_reserved = self._holds_a_retry = False

    def take(self, wait: bool) -> ClipJob | None:
        if (self._engine_is_reserved or self._spare_bytes <= 0) and not wait:
            return None
        while self._top_up(needed_now=True):
            if wait:
                with self._phases.measure("wait_for_clips"):
                    wait_for(self._ahead, return_when=FIRST_COMPLETED)
            ready = next((future for future in self._ahead if future.done()), None)
            if ready is None or (self._runs_alone(ready.result().claim) and not wait):
                return None
            self._ahead.remove(ready)
            self._count_stock()
            if job := self._hand_over(ready.result()):
                self._top_up(needed_now=False)
                return job
        return None

    def finish(self, outcome: Outcome) -> None:
        asked, claim = self._rows_in_engine.pop(outcome.key)
        if not asked.add(outcome):
            return
        self._save(asked.record(self._prompter))
        self._clips_in_engine[claim.number] -= 1
        if not self._clips_in_engine[claim.number]:
            del self._clips_in_engine[claim.number]
            self._spare_bytes += self._media_bytes.pop(claim.number)
            self._release(claim)

    def close(self) -> None:
        """Frees the clips that a broken turn left: their callbacks refer to the feed."""
        self._ahead.clear()
        self._count_stock()

    def _runs_alone(self, claim: Claim) -> bool:
        """So that no other clip affects its rounding, or shares the blame if it crashes the rank again."""
        return self._prompter.spec.execution.reproducible or claim.crashes > 0

    def _most_ahead(self) -> int:
        """With a second clip waiting for each decoder, none idles while the engine launches a long pass."""
        decoders = self._turn.readers.pool.size
        fitting = max(0, self._spare_bytes) // self._largest_bytes if self._largest_bytes else 0
        return decoders + min(decoders, fitting)

    def _top_up(self, needed_now: bool) -> bool:
        # Clips that were in a crash are claimed first, so nothing else is in this process while one is.
        while len(self._ahead) < self._most_ahead() and not self._holds_a_retry:
            claim = self._turn.take(len(self._ahead), needed_now and not self._ahead)
            if claim is None:
                break
            self._holds_a_retry = claim.crashes > 0
            self._crash_log.entered(claim.number)
            self._ahead.append(self._turn.readers.threads.submit(self._prepare, claim))
            self._ahead[-1].add_done_callback(self._count_stock)
        return bool(self._ahead)

    def _count_stock(self, _: object = None) -> None:
        self._turn.readers.pool.note_stock(sum(future.done() for future in self._ahead.copy()))

    def _hand_over(self, prepared: _Prepared) -> ClipJob | None:
        claim = prepared.claim
        self._phases.add("decode_in_workers", 0 if prepared.is_from_gpu else prepared.decode_seconds)
        if prepared.is_from_gpu:
            self._phases.add("decode_on_gpu", prepared.decode_seconds)
        for record in prepared.failures:
            self._save(record)
        if prepared.job:
            for asked in prepared.asked:
                self._rows_in_engine.update((request.key, (asked, claim)) for request in asked.requests)
            self._clips_in_engine[claim.number] = len(prepared.asked)
            size = self._media_bytes[claim.number] = prepared.media_bytes
            self._spare_bytes, self._largest_bytes = self._spare_bytes - size, max(self._largest_bytes, size)
            self._engine_is_reserved = self._runs_alone(claim)
        else:
            self._release(claim)
        return prepared.job

    def _release(self, claim: Claim) -> None:
        self._turn.release(claim)
        self._crash_log.left(claim.number)
        self._holds_a_retry = False

    def _prepare(self, claim: Claim) -> _Prepared:
        prepared = _Prepared(claim)
        rows = [self._dataset.row(index) for index in claim.indices]
        prepared.failures = [make_record(row, error=row.problem) for row in rows if row.problem]
        rows = [row for row in rows if not row.problem]
        try:
            if claim.crashes >= MAX_CRASHES:
                path = claim.media[0].path if claim.media else None
                raise RowError(f"{path}: the rank crashed {claim.crashes} times while answering about this clip")
            started = time.monotonic()
            clips, features = self._turn.read(claim.media) if rows and claim.media else ([], None)
            prepared.decode_seconds = time.monotonic() - started
            prepared.is_from_gpu = any(clip.is_from_gpu for clip in clips)
            with self._prompter.lock:
                self._prompt(rows, clips, features, prepared)
        except Exception as error:
            prepared.failures += [make_record(row, error=describe(error)) for row in rows]
        return prepared

    def _prompt(self, rows: list[Row], clips: list[Clip], features: Features | None, prepared: _Prepared) -> None:
        prompts = self._prompter.for_clips(*clips)
        frame_indices = next((clip.frame_indices for clip in clips if clip.kind != "sound"), [])
        used_audio = any(clip.sound is not None for clip in clips)
        sampling = self._prompter.spec.sampling
        for row in rows:
            try:
                if row.media != prepared.claim.media:
                    raise RowError("the row was grouped under other media than it shows, which is a fault in avlm")
                request, messages, opens_thought = prompts.prompt(row)
            except Exception as error:
                prepared.failures.append(make_record(row, error=describe(error)))
            else:
                shown = Shown(
                    messages, len(request.tokens), frame_indices, used_audio, opens_thought, sampling.choice_probs
                )
                prepared.asked.append(AskedRow(row, shown, request, sampling.samples))
        requests = [request for asked in prepared.asked for request in asked.requests]
        prepared.job = ClipJob(requests, {} if features else prompts.media, features) if requests else None
        if clips and prepared.job and (media := prepared.job.media):
            # The block holds the frames until the last row ends, even if the model takes a smaller copy.
            frame_bytes = sum(clip.frames.nbytes for clip in clips)
            prepared.media_bytes = max(frame_bytes, sum(tensor.nbytes for tensor in media.values()))
