"""The parent's side of the process that decodes on the GPU: starts it, lends its lanes, and replaces it."""

import socket
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from avlm.media.children import ask, start_child
from avlm.media.clip import Clip, MediaOptions
from avlm.media.worker import receive

HELPER = "avlm.media.nvdec.helper"
NO_MEMORY = "the decode workers leave it no host memory"
MAX_STARTS = 3
EXIT_SECONDS = 5  # a process that hangs in the driver may outlast a kill


class Lane(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: socket.socket


class Lanes:
    """Each reads one clip at a time. `idle` belongs to whoever holds `changed`."""

    def __init__(self, gpu: int, count: int, changed: threading.Condition) -> None:
        self.idle: list[Lane] = []
        self.problem = None if count else NO_MEMORY  # why there are no lanes, and never will be
        self.clips = 0
        self.declined: Counter[str] = Counter()  # clips left to the CPU, by reason
        self._gpu, self._count, self._changed = gpu, count, changed
        self._process: subprocess.Popen[bytes] | None = None  # the latest
        self._serving: subprocess.Popen[bytes] | None = None  # the same, while it takes clips
        self._connections: list[socket.socket] = []  # to the latest
        self._keeper = threading.Thread(target=self._keep_running, name="nvdec", daemon=True)
        self._keeper.start()

    @property
    def size(self) -> int:
        """With those that are still starting."""
        return 0 if self.problem else self._count

    def read(self, lane: Lane, path: str, options: MediaOptions, timeout: float) -> Clip | None:
        """None if the CPU must read it. Takes the lane back."""
        try:
            answer, has_failed = ask(lane.connection, (path, options), timeout), False
        except (EOFError, OSError) as error:
            answer, has_failed = f"the helper {'hung' if isinstance(error, TimeoutError) else 'ended'}", True
        with self._changed:
            if has_failed:
                self._stop(lane.process)  # which wakes those who wait on its other lanes
            if lane.process is self._serving:
                self.idle.append(lane)
                self._changed.notify_all()
            else:
                lane.connection.close()
            if isinstance(answer, Clip):
                self.clips += 1
                return answer
            self.declined[answer] += 1
            return None

    def close(self) -> None:
        with self._changed:
            self.problem = self.problem or "closed"
            if self._process:
                self._stop(self._process)
        self._keeper.join(EXIT_SECONDS)

    def _keep_running(self) -> None:
        """Linux ends the helper with this thread."""
        with suppress(OSError):  # no process could be started
            for _ in range(MAX_STARTS):
                self._run_helper()
        self.problem = self.problem or "its helper kept failing"

    def _run_helper(self) -> None:
        with self._changed:
            if self.problem:
                return
            process, connections = start_child(HELPER, str(self._gpu), connections=self._count)
            self._process, self._connections = process, connections
        try:
            problem = receive(connections[0])
        except (EOFError, OSError):
            problem = "its helper crashed as it started"
        with self._changed:
            self.problem = self.problem or problem
            self._serving, self.idle = process, [Lane(process, connection) for connection in connections]
            if self.problem:
                self._stop(process)
            self._changed.notify_all()
        process.wait()
        with self._changed:
            self._stop(process)

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        process.kill()
        for connection in self._connections if process is self._process else ():
            with suppress(OSError):  # it is closed already
                connection.shutdown(socket.SHUT_RDWR)  # so that nobody waits on a helper that outlasts the kill
        if process is self._serving:
            self._serving = None
            while self.idle:
                self.idle.pop().connection.close()
