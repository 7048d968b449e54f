"""Decode workers. They are processes because only a kill ends a decoder that hangs in native code."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import TypeVar

from avlm.config import memory
from avlm.errors import RowError
from avlm.media.children import ask, start_child
from avlm.media.clip import Clip, MediaOptions
from avlm.media.nvdec import MAX_LANES
from avlm.media.nvdec.lanes import Lanes
from avlm.media.paths import is_still
from avlm.media.reader import read_clip
from avlm.processes import usable_cores
from avlm.progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 14
BYTES_A_WORKER = 3 << 30  # 128 frames of 1080p in the worker, on their way, and waiting for the model
# Beside a GPU, its launches and NVDEC's lanes come first: they make far more of a core than a worker does.
NICENESS_BESIDE_GPU = 10
AMPLE_STOCK = 16  # clips that wait for the model, and would last it until a lane has read another


def default_worker_count(on_gpu: bool, ranks_on_node: int = 1) -> int:
    """A GPU wants nearly all the cores to feed it. A model on the CPU needs them itself."""
    cores = usable_cores()
    by_cores = cores // ranks_on_node - 2 if on_gpu else cores // ranks_on_node // 8
    by_memory = memory.total_bytes() // ranks_on_node // BYTES_A_WORKER
    return max(1, min(by_cores, by_memory, MAX_WORKERS))


def lane_count(workers: int, ranks_on_node: int = 1) -> int:
    """A clip that the GPU decodes takes as much host memory as any other."""
    return max(0, min(MAX_LANES, memory.total_bytes() // ranks_on_node // BYTES_A_WORKER - workers))


def _suits_a_lane(path: str, options: MediaOptions) -> bool:
    """Lanes decode the pictures of whole video files."""
    medium = options.medium
    is_whole_video = medium.kind == "video" and not (medium.is_stretch or medium.frames or is_still(path))
    return is_whole_video and options.has_pictures and options.decoder == "pyav" and not os.path.isdir(path)  # noqa: PTH112


class _Worker:
    def __init__(self, niceness: int) -> None:
        self.process, (self.connection,) = start_child("avlm.media.worker")
        with suppress(OSError):  # it has ended already
            os.setpriority(os.PRIO_PROCESS, self.process.pid, niceness)

    def end(self) -> int:
        self.process.kill()
        self.connection.close()
        return self.process.wait()


class DecodePool:
    """A set of workers. Linux ends each with the thread that started it, so threads that `read` must outlast it."""

    def __init__(self, workers: int, timeout: float, gpu: int | None = None, lanes: int | None = MAX_LANES) -> None:
        """With the number of a `gpu`, up to `lanes` more clips are decoded there. None means that none are wanted."""
        self.timeout = timeout
        self._closed, self._is_short, self._changed = False, True, threading.Condition()
        self.lanes = Lanes(gpu, lanes, self._changed) if gpu is not None and lanes is not None else None
        self._niceness = os.nice(0) + (0 if gpu is None else NICENESS_BESIDE_GPU)
        self._workers = {_Worker(self._niceness) for _ in range(workers)}
        self._worker_count, self._idle = workers, deque(self._workers)

    @property
    def size(self) -> int:
        """How many clips it can read at once."""
        return self._worker_count + (self.lanes.size if self.lanes else 0)

    def note_stock(self, clips: int) -> None:
        """Tells it how many are read and wait for the model."""
        with self._changed:
            if self._is_short != (is_short := clips < AMPLE_STOCK):
                self._is_short = is_short
                self._changed.notify_all()

    def read(self, path: str, options: MediaOptions) -> Clip:
        """The GPU takes a clip only if the workers fall behind: the model stops for about 0.5 ms at each frame."""
        if not (lanes := self.lanes) or not _suits_a_lane(path, options):
            return self.call(read_clip, path, options)
        with self._changed:
            self._changed.wait_for(lambda: self._idle or (self._is_short and lanes.idle))
            reader = self._idle.popleft() if self._idle else lanes.idle.pop()
        if isinstance(reader, _Worker):
            return self._call_in(reader, read_clip, path, options)
        return lanes.read(reader, path, options, self.timeout) or self.call(read_clip, path, options)

    def call(self, read: Callable[[str, MediaOptions], Result], path: str, options: MediaOptions) -> Result:
        """Blocks until a worker has run `read` on the clip."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle)
            worker = self._idle.popleft()
        return self._call_in(worker, read, path, options)

    def _call_in(
        self, worker: _Worker, read: Callable[[str, MediaOptions], Result], path: str, options: MediaOptions
    ) -> Result:
        try:
            if worker.process.poll() is not None:  # it died while idle, which is not this clip's fault
                worker = self._replace(worker)
            result = ask(worker.connection, (read, path, options), self.timeout)
        except TimeoutError:
            worker = self._replace(worker)
            raise RowError(f"{path}: decoding took longer than decode_timeout_seconds ({self.timeout:g})") from None
        except (EOFError, OSError):
            status = worker.end()
            worker = self._replace(worker)
            raise RowError(f"{path}: the decoder crashed (status {status})") from None
        finally:
            with self._changed:
                self._idle.append(worker)
                self._changed.notify_all()
        if isinstance(result, RowError):
            raise result
        return result

    def _replace(self, worker: _Worker) -> _Worker:
        worker.end()
        if self._closed:
            return worker
        fresh = _Worker(self._niceness)
        self._workers.discard(worker)
        self._workers.add(fresh)
        return fresh

    def close(self) -> None:
        """Also wakes the threads that wait in `read`."""
        self._closed = True
        workers = list(self._workers)
        for worker in workers:
            worker.process.kill()
        if self.lanes:
            self.lanes.close()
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
