"""Replies that were paid for. Each is filed under its whole request, so none can outlive what it is about."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, Generic

from avlm.evals.judge.task import Reply, Task
from avlm.evals.judge.verdict import Failure, looks_cut_off
from avlm.runs.files import end_torn_line, writing_to


def request_key(base_url: str, request: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([base_url, request], sort_keys=True).encode()).hexdigest()


class Ledger(Generic[Reply]):
    """The saved replies of a folder, and of the runs that it held before."""

    def __init__(self, folder: Path, task: Task[Reply], shared: dict[str, str]) -> None:
        """`shared` has the replies of a sweep's earlier cells, so that equal answers cost once and score alike."""
        self._path, self._read, self._shared = folder / task.ledger, task.read, shared
        self._replies: dict[str, str] = {}
        self._append(b"")  # a folder that can't be written is refused before anything is paid
        # A new run of the same name gives many of the same answers.
        for path in (*sorted(folder.glob(f"previous/*/{task.ledger}")), self._path):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, LookupError, TypeError):  # torn by a crash
                    entry = json.loads(line)
                    reply = str(entry["reply"])
                    if "finished" in entry or not looks_cut_off(reply):  # older entries may have been cut off
                        self._replies[entry["request"]] = reply

    def get(self, key: str) -> Reply | None:
        if not isinstance(found := self._read(self._replies.get(key, "")), Failure):
            self._shared.setdefault(key, found.reply)
        elif not isinstance(found := self._read(self._shared.get(key, "")), Failure):
            self.save(key, found)
        return None if isinstance(found, Failure) else found

    def save(self, key: str, found: Reply) -> None:
        self._shared.setdefault(key, found.reply)
        self._append(json.dumps({"request": key, "reply": found.reply, "finished": True}).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        with writing_to(self._path):
            self._path.parent.mkdir(exist_ok=True)
            end_torn_line(self._path)
            with self._path.open("ab") as file:
                file.write(line)
