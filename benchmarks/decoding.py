"""Clips decoded a second by the CPU's workers, by NVDEC, and by both, with no model on the GPU.

Each figure comes from a fresh pool, which also gives the wait for its first clip.
"""

import argparse
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
from workloads import BROADCAST, HD, Footage, write_sources

from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.nvdec import MAX_LANES
from avlm.media.pool import DecodePool, default_worker_count

OPTIONS = MediaOptions(FrameRule(2, 128), sampling_rate=16000)
TOY = Footage(320, 180, 30, "500k")


def gpu_mib_used():
    with suppress(OSError, ValueError):
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.run(query, capture_output=True).stdout)
    return 0


def cpu_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def read_on_gpu(pool, path):
    """None if it is declined, since this pool has no worker to fall back on."""
    lanes = pool.lanes
    while not lanes.problem:
        try:
            lane = lanes.idle.pop()
        except IndexError:
            time.sleep(0.01)
        else:
            return lanes.read(lane, path, OPTIONS, pool.timeout)
    return None


def measure(name, workers, lanes, path, seconds, expected):
    """The rate is that of the `seconds` after the first round of clips. A clip partly in them counts in part."""
    mib_before, started, size = gpu_mib_used(), time.monotonic(), workers + lanes
    finished: list[float] = []
    with ThreadPoolExecutor(size) as threads, closing(DecodePool(workers, 20, 0, lanes or None)) as pool:

        def read_on(_):
            times, clip = [started], None
            while len(finished) < size or times[-1] < finished[size - 1] + seconds:
                if not (clip := pool.read(path, OPTIONS) if workers else read_on_gpu(pool, path)):
                    break
                times.append(time.monotonic())
                finished.append(times[-1])
            return times, clip

        if ends := [(times, clip) for times, clip in threads.map(read_on, range(size)) if clip]:
            window = finished[size - 1] + np.array([0, seconds])
            rate = sum(np.ptp(np.interp(window, times, range(len(times)))) for times, _ in ends) / seconds
            first, count = finished[0] - started, len(finished)
            expected = ends[0][1].frames if expected is None else expected
            verdict = "equal" if all(np.array_equal(clip.frames, expected) for _, clip in ends) else "DIFFERENT"
            print(
                f"{name}: {rate:.1f} clips/s; the first after {first:.2f} s; {cpu_seconds() / count:.2f} CPU s a clip; "
                f"{verdict} frames"
            )
        if pool.lanes:
            print(
                f"{name}: {pool.lanes.clips} clips on NVDEC, in {gpu_mib_used() - mib_before} MiB; "
                f"declined: {dict(pool.lanes.declined)}; problem: {pool.lanes.problem}"
            )
    return expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where the clips are kept, so that they are written only once")
    parser.add_argument("--seconds", type=float, default=1.5, help="of reading for each figure, after the first clips")
    parser.add_argument("--toy", action="store_true", help="tiny clips, to see that it runs")
    arguments = parser.parse_args()
    workers = default_worker_count(on_gpu=True)
    pools = {"CPU": (workers, 0), "NVDEC": (0, MAX_LANES), "both": (workers, MAX_LANES)}
    footages, length, seconds = ([TOY], 1, 0.2) if arguments.toy else ([HD, BROADCAST], 12, arguments.seconds)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor() as writers:
        folder = arguments.folder or Path(temporary)
        sources = list(writers.map(lambda footage: write_sources(folder, length, footage), footages))
        for footage, (path, *_) in zip(footages, sources, strict=True):
            expected = None
            for name, sizes in pools.items():
                expected = measure(f"{footage.height}p{footage.fps}, {name}", *sizes, str(path), seconds, expected)


if __name__ == "__main__":
    main()
