import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

from avlm.errors import RowError
from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.pool import DecodePool
from avlm.media.reader import read_clip
from tests.support.inputs import write_clip

OPTIONS = MediaOptions(FrameRule(5, 128), sampling_rate=16000)


def workers():
    return [child for child in psutil.Process().children() if "avlm.media.worker" in child.cmdline()]


def test_a_worker_returns_the_clip_or_its_fault_and_ends_with_the_pool(tmp_path):
    path = str(write_clip(tmp_path / "clip.mp4"))
    with closing(DecodePool(2, timeout=60)) as pool:
        with pytest.raises(RowError, match="No such file"):
            pool.read(path + ".absent", OPTIONS)
        clip, expected = pool.read(path, OPTIONS), read_clip(path, OPTIONS)
        assert len(workers()) == 2
    assert np.array_equal(clip.frames, expected.frames)
    assert np.array_equal(clip.sound, expected.sound)
    assert workers() == []


def test_a_hung_or_crashed_worker_fails_its_clip_and_is_replaced(tmp_path):
    path = str(write_clip(tmp_path / "clip.mp4"))
    with closing(DecodePool(1, timeout=60)) as pool:
        pool.read(path, OPTIONS)
        (hung,) = workers()
        hung.suspend()
        pool.timeout = 0.2
        with pytest.raises(RowError, match="longer than decode_timeout_seconds"):
            pool.read(path, OPTIONS)
        assert not hung.is_running()

        pool.timeout = 60
        pool.read(path, OPTIONS)
        (crashing,) = workers()
        crashing.suspend()
        threading.Timer(0.5, crashing.kill).start()
        with pytest.raises(RowError, match="the decoder crashed"):
            pool.read(path, OPTIONS)
        assert len(pool.read(path, OPTIONS).frames) == 10


def spin_on_clip_7(path, options):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while path == "7":
        pass
    return path


def test_one_decoder_of_twenty_that_spins_and_ignores_sigterm_costs_only_its_clip():
    def read(number):
        try:
            return pool.call(spin_on_clip_7, str(number), OPTIONS)
        except RowError as error:
            return error

    with ThreadPoolExecutor(1) as thread, closing(DecodePool(1, timeout=60)) as pool:
        results = list(thread.map(read, range(7)))
        (spinning,) = workers()
        pool.timeout = 0.5
        results += thread.map(read, [7])
        pool.timeout = 60
        results += thread.map(read, range(8, 20))
        assert not spinning.is_running()
    assert "longer than decode_timeout_seconds" in str(results.pop(7))
    assert results == [str(number) for number in range(20) if number != 7]
    assert workers() == []


def test_a_hung_worker_dies_with_a_parent_that_is_killed(tmp_path):
    script = (
        "import sys; from avlm.media.pool import *; from avlm.media.frame_rule import FrameRule\n"
        "pool = DecodePool(1, 60); pool.read(sys.argv[1], MediaOptions(FrameRule(1, 1))); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, write_clip(tmp_path / "clip.mp4")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        worker.suspend()
        parent.kill()
        hung_up = select.select([parent.stdout], [], [], 20)[0]  # the worker holds the pipe's other end
        if not hung_up:
            worker.kill()
    assert hung_up
