"""A rank's append-only file of records, and an index over all of a run's journals."""

import json
import os
import time
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from enum import IntEnum
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from avlm.errors import naming
from avlm.runs.files import end_torn_line
from avlm.runs.records import SUCCESS

JOURNALS = "rank_results"
SYNC_INTERVAL_SECONDS = 10
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def _as_valid_json(line: bytes) -> bytes:
    """With null for NaN and infinity, which Python writes and other parsers refuse. Format 1 journals hold them."""
    if b"NaN" not in line and b"Infinity" not in line:
        return line
    return _to_json(json.loads(line, parse_constant=lambda _: None)).encode()


class Journal:
    """A record is with the kernel when `append` returns, so it outlives this process; soon after, the node too."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        (run_dir / JOURNALS).mkdir(exist_ok=True)
        end_torn_line(path := run_dir / JOURNALS / f"rank_{rank}.jsonl")
        self._file = path.open("ab", buffering=0)
        self._synced = time.monotonic()

    def append(self, record: Mapping[str, Any]) -> None:
        # A path that isn't valid Unicode can reach an error message.
        data = _as_valid_json(_to_json(record).encode(errors="replace")) + b"\n"
        with naming(self._file.name):
            while data:
                data = data[self._file.write(data) :]
        if time.monotonic() - self._synced > SYNC_INTERVAL_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())


class RowState(IntEnum):
    """A row's state, as the journals have it."""

    LEFT = 0
    FAILED = 1
    ANSWERED = 2
    TRUNCATED = 3  # answered, but cut at the token limit


class JournalIndex:
    """Where each row's record lies. An answer beats a failure, and a torn line counts as no record."""

    def __init__(self, run_dir: Path, rows: int) -> None:
        self.states = bytearray(rows)
        # Oldest first, so that a row that failed twice keeps its later cause.
        self._paths = sorted((run_dir / JOURNALS).glob("rank_*.jsonl"), key=lambda path: path.stat().st_mtime_ns)
        self._journal, self._offset, self._length = (array("q", bytes(8 * rows)) for _ in range(3))
        for number, path in enumerate(self._paths):
            with path.open("rb", buffering=1 << 20) as file:
                offset = 0
                for line in file:
                    self._note(line, number, offset)
                    offset += len(line)

    def _note(self, line: bytes, journal: int, offset: int) -> None:
        try:
            record = from_json(line, cache_strings="keys")
            index, state = record["index"], _state_of(record)
            if index < 0 or self.states[index] >= RowState.ANSWERED:
                return
        except (ValueError, LookupError, TypeError):
            return
        self.states[index] = state
        self._journal[index], self._offset[index], self._length[index] = journal, offset, len(line.rstrip())

    def answered(self) -> bytes:
        """One flag a row."""
        return bytes(state >= RowState.ANSWERED for state in self.states)

    def counts(self) -> Counter[RowState]:
        return Counter({state: self.states.count(state) for state in RowState})

    def lines(self) -> Iterator[bytes]:
        """The records that exist, in input order."""
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")).fileno() for path in self._paths]
            for index, state in enumerate(self.states):
                if state != RowState.LEFT:
                    line = os.pread(files[self._journal[index]], self._length[index], self._offset[index])
                    yield _as_valid_json(line)


def _state_of(record: Mapping[str, Any]) -> RowState:
    if record["inference_status"] != SUCCESS:
        return RowState.FAILED
    return RowState.TRUNCATED if record["finish_reason"] == "length" else RowState.ANSWERED
