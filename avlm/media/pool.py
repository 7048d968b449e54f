"""Decode workers. They are processes because only a kill ends a decoder that hangs in native code."""

import os
import queue
import selectors
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from avlm.config import memory
from avlm.errors import RowError
from avlm.media.clip import Clip, MediaOptions
from avlm.media.reader import read_clip
from avlm.media.worker import receive, send
from avlm.processes import child_environment, usable_cores
from avlm.progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 14
BYTES_A_WORKER = 3 << 30  # 128 frames of 1080p in the worker, on their way, and waiting for the model


def default_worker_count(on_gpu: bool, ranks_on_node: int = 1) -> int:
    """A GPU wants nearly all the cores to feed it. A model on the CPU needs them itself."""
    cores = usable_cores()
    by_cores = cores // ranks_on_node - 2 if on_gpu else cores // ranks_on_node // 8
    by_memory = memory.total_bytes() // ranks_on_node // BYTES_A_WORKER
    return max(1, min(by_cores, by_memory, MAX_WORKERS))


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "avlm.media.worker", str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=child_environment(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"),
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )

    def ask(self, request: object, timeout: float) -> Any:
        send(self.connection, request)
        with selectors.PollSelector() as selector:  # epoll would sleep on when another thread closes the socket
            selector.register(self.connection, selectors.EVENT_READ)
            if not selector.select(timeout):
                raise TimeoutError
        return receive(self.connection)

    def end(self) -> int:
        self.process.kill()
        self.connection.close()
        return self.process.wait()


class DecodePool:
    """A set of workers. Linux ends each with the thread that started it, so threads that `read` must outlast it."""

    def __init__(self, workers: int, timeout: float) -> None:
        self.size = workers
        self.timeout = timeout
        self._closed = False
        self._workers = {_Worker() for _ in range(workers)}
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def read(self, path: str, options: MediaOptions) -> Clip:
        return self.call(read_clip, path, options)

    def call(self, read: Callable[[str, MediaOptions], Result], path: str, options: MediaOptions) -> Result:
        """Blocks until a worker has run `read` on the clip. Up to `size` threads may call this at once."""
        worker = self._idle.get()
        try:
            if worker.process.poll() is not None:  # it died while idle, which is not this clip's fault
                worker = self._replace(worker)
            result = worker.ask((read, path, options), self.timeout)
        except TimeoutError:
            worker = self._replace(worker)
            raise RowError(f"{path}: decoding took longer than decode_timeout_seconds ({self.timeout:g})") from None
        except (EOFError, OSError):
            status = worker.end()
            worker = self._replace(worker)
            raise RowError(f"{path}: the decoder crashed (status {status})") from None
        finally:
            self._idle.put(worker)
        if isinstance(result, RowError):
            raise result
        return result

    def _replace(self, worker: _Worker) -> _Worker:
        worker.end()
        if self._closed:
            return worker
        fresh = _Worker()
        self._workers.discard(worker)
        self._workers.add(fresh)
        return fresh

    def close(self) -> None:
        """Also wakes the threads that wait in `read`."""
        self._closed = True
        workers = list(self._workers)
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.end()


def map_clips(
    action: str, work: Callable[[DecodePool, Item], Result], items: Sequence[Item], workers: int | None, timeout: float
) -> list[Result | RowError]:
    """What `work` gives or raises for each item, in order. By default it takes all cores, as no model needs them."""
    by_memory = max(1, memory.total_bytes() // BYTES_A_WORKER)
    workers = min(workers or min(usable_cores(), by_memory, MAX_WORKERS), len(items))
    threads, results = ThreadPoolExecutor(workers or 1), list[Result | RowError]()
    with closing(DecodePool(workers, timeout)) as pool, Progress(action, len(items), "clips") as progress:
        try:
            for future in [threads.submit(work, pool, item) for item in items]:
                error = future.exception()
                results.append(error if isinstance(error, RowError) else future.result())
                progress.advance()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return results
