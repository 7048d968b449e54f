"""How the pool shares clips between its workers and the GPU's helper, which is a real process with a stand-in."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import avlm
from avlm.config import memory
from avlm.driver import session
from avlm.driver.blocks import Readers
from avlm.errors import RowError
from avlm.media.nvdec import MAX_LANES, lanes
from avlm.media.paths import MediaRef
from avlm.media.pool import AMPLE_STOCK, BYTES_A_WORKER, DecodePool, lane_count
from avlm.media.reader import read_clip
from tests.media.nvdec_stand_in import ABSENT_GPU, WIDTH_THAT_CRASHES, WIDTH_THAT_HANGS
from tests.media.test_pool import OPTIONS
from tests.support.inputs import hf_row, write_clip, write_rows, write_video
from tests.support.waiting import is_alive, wait_until

STAND_IN = "tests.media.nvdec_stand_in"


@pytest.fixture
def clip(tmp_path):
    return str(write_clip(tmp_path / "clip.mp4"))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as threads:
        yield threads


@pytest.fixture
def pool(monkeypatch, threads):
    monkeypatch.setattr(lanes, "HELPER", STAND_IN)
    with closing(DecodePool(1, timeout=60, gpu=0, lanes=2)) as pool:
        wait_until(lambda: pool.lanes.idle)
        forked = [lane.pid for lane in helpers()[0].children()]
        yield pool
    assert (helpers(), len(forked)) == ([], 2)
    wait_until(lambda: not any(map(is_alive, forked)))


def helpers():
    return [child for child in psutil.Process().children() if STAND_IN in child.cmdline()]


def wait_for_file(path, options):
    Path(path + ".begun").touch()
    while not Path(path).exists():
        time.sleep(0.01)


@contextmanager
def busy_worker(pool, threads, clip):
    gate = Path(f"{clip}.{time.monotonic_ns()}")
    held = threads.submit(pool.call, wait_for_file, str(gate), OPTIONS)
    wait_until(Path(f"{gate}.begun").exists)
    try:
        yield
    finally:
        gate.touch()
    held.result()


def named(clip, name):
    return str(shutil.copy(clip, Path(clip).with_name(name)))


def test_the_gpu_takes_a_clip_only_while_every_worker_is_busy_and_leaves_the_verdict_to_them(pool, threads, clip):
    on_cpu = pool.read(clip, OPTIONS)
    with busy_worker(pool, threads, clip):
        on_gpu = pool.read(clip, OPTIONS)
        by_decord = threads.submit(pool.read, clip, replace(OPTIONS, decoder="decord"))
        foreign = threads.submit(pool.read, str(write_clip(Path(clip).with_name("b.mp4"), codec="mpeg4")), OPTIONS)
        absent = threads.submit(pool.read, clip + ".absent", OPTIONS)
        wait_until(lambda: pool.lanes.declined.total() == 2)
        assert not any(future.done() for future in (by_decord, foreign, absent))
    assert (on_cpu.is_from_gpu, on_gpu.is_from_gpu, pool.lanes.clips, pool.size) == (False, True, 1, 3)
    assert np.array_equal(on_gpu.frames, on_cpu.frames)
    assert np.array_equal(on_gpu.sound, on_cpu.sound)
    assert len(foreign.result().frames) == 10
    assert pool.lanes.declined["it is not H.264"] == 1
    with pytest.raises(RowError, match="No such file"):
        absent.result()


def test_the_gpu_is_spared_while_enough_clips_wait_for_the_model(pool, threads, clip):
    pool.note_stock(AMPLE_STOCK)
    with busy_worker(pool, threads, clip):
        read = threads.submit(pool.read, clip, OPTIONS)
        assert not wait([read], timeout=0.3).done
        assert len(pool.lanes.idle) == 2
        pool.note_stock(AMPLE_STOCK - 1)
        assert read.result(20).is_from_gpu


def test_a_hang_or_crash_of_the_helper_fails_no_clip_and_it_is_replaced_only_so_often(pool, threads, clip):
    hangs, crashes = (
        str(write_video(Path(clip).with_stem(str(width)), [np.full((32, width, 3), width, np.uint8)] * 2, 10, None))
        for width in (WIDTH_THAT_HANGS, WIDTH_THAT_CRASHES)
    )
    with busy_worker(pool, threads, clip):
        pool.timeout = 0.2
        reads = [threads.submit(pool.read, hangs, OPTIONS)]
        wait_until(lambda: pool.lanes.declined["the helper hung"], 20)
        pool.timeout = 60
        assert pool.read(clip, OPTIONS).is_from_gpu
        reads.append(threads.submit(pool.read, hangs, OPTIONS))  # a bystander of the crash
        wait_until(lambda: len(pool.lanes.idle) == 1)
        second = pool.lanes.idle[0].process
        reads.append(threads.submit(pool.read, crashes, OPTIONS))
        wait_until(lambda: pool.lanes.declined.total() == 3, 20)
        wait_until(lambda: any(lane.process is not second for lane in pool.lanes.idle), 20)
        assert pool.read(clip, OPTIONS).is_from_gpu
        helpers()[0].children()[0].kill()  # an idle lane, which takes the helper with it
        wait_until(lambda: pool.lanes.problem, 20)
    for read, path in zip(reads, [hangs, hangs, crashes], strict=True):
        assert np.array_equal(read.result().frames, read_clip(path, OPTIONS).frames)
    assert (pool.size, helpers()) == (1, [])


def test_a_helper_that_outlasts_its_kill_holds_up_no_clip(pool, threads, clip, monkeypatch):
    (helper,) = helpers()
    helper.suspend()
    monkeypatch.setattr(pool.lanes._process, "kill", lambda: None)  # as if it hung in the driver
    try:
        bystander = threads.submit(pool.lanes.read, pool.lanes.idle.pop(), clip, OPTIONS, 60)
        assert pool.lanes.read(pool.lanes.idle.pop(), clip, OPTIONS, 0.1) is None
        assert bystander.result(10) is None
    finally:
        helper.kill()


@pytest.mark.parametrize("helper", [lanes.HELPER, STAND_IN])
def test_without_nvdec_the_workers_read_everything_and_nothing_is_printed(monkeypatch, capfd, clip, helper):
    monkeypatch.setattr(lanes, "HELPER", helper)
    with closing(DecodePool(1, timeout=60, gpu=ABSENT_GPU)) as pool, ThreadPoolExecutor(3) as threads:
        assert [len(read.frames) for read in threads.map(pool.read, [clip] * 3, [OPTIONS] * 3)] == [10] * 3
        assert "helper" not in wait_until(lambda: pool.lanes.problem)
        assert pool.size == 1
    assert capfd.readouterr() == ("", "")


def test_a_run_keeps_the_lanes_fed_and_tells_what_they_decoded(monkeypatch, capsys, native, clip, tmp_path):
    def with_a_stalled_worker(workers, timeout, gpu, count):
        readers = Readers(workers, timeout, 0, 2)
        wait_until(lambda: readers.pool.lanes.idle)
        call = readers.pool._call_in
        readers.pool._call_in = lambda *given: wait_until(lambda: readers.pool.lanes.clips == 2, 20) and call(*given)
        return readers

    monkeypatch.setattr(lanes, "HELPER", STAND_IN)
    monkeypatch.setattr(session, "Readers", with_a_stalled_worker)
    rows = write_rows(tmp_path / "rows.jsonl", [hf_row(named(clip, f"{number}.mp4"), "?") for number in range(3)])
    small = {"device": "cpu", "decode_workers": 1, "max_new_tokens": 1, "base_output_dir": tmp_path}
    summary = avlm.run(model_path=native, data_path=rows, **small)
    assert (summary.answered, summary.clips_decoded_on_gpu) == (3, 2)
    assert summary.seconds["decode_on_gpu"] > 0
    assert "and NVDEC" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "starts"), [({}, True), ({"gpu_decoding": False}, False), ({"reproducible": True}, False)]
)
def test_settings_keep_the_helper_from_starting(monkeypatch, capsys, native, clip, tmp_path, settings, starts):
    def as_on_a_gpu(workers, timeout, gpu, count):
        made.append(Readers(workers, timeout, ABSENT_GPU, count))
        return made[0]

    made = []
    monkeypatch.setattr(session, "Readers", as_on_a_gpu)
    monkeypatch.setattr(session, "lane_count", lambda *_: 1)
    rows = write_rows(tmp_path / "rows.jsonl", [hf_row(clip, "?")])
    small = {"device": "cpu", "decode_workers": 1, "max_new_tokens": 1, "base_output_dir": tmp_path}
    assert avlm.run(model_path=native, data_path=rows, **small, **settings).answered == 1
    assert (made[0].pool.lanes is not None, "NVDEC" in capsys.readouterr().err) == (starts, starts)


def test_lanes_take_only_the_host_memory_that_the_workers_leave(monkeypatch):
    monkeypatch.setattr(memory, "total_bytes", lambda: 20 * BYTES_A_WORKER)
    assert (lane_count(4), lane_count(8, ranks_on_node=2), lane_count(30)) == (MAX_LANES, 2, 0)


def test_without_memory_for_a_lane_the_workers_read_and_the_reason_is_known(clip):
    with closing(DecodePool(1, 20, gpu=ABSENT_GPU, lanes=0)) as pool:
        assert (pool.size, pool.read(clip, OPTIONS).is_from_gpu) == (1, False)
        assert "host memory" in pool.lanes.problem


def test_a_lane_follows_a_rows_frame_settings_and_leaves_stretches_to_the_workers(pool, threads, clip):
    own_rate, stretch = (OPTIONS.showing(MediaRef(clip, **medium)) for medium in ({"fps": 2}, {"start": 1}))
    with busy_worker(pool, threads, clip):
        waiting = threads.submit(pool.read, clip, stretch)
        whole = pool.read(clip, own_rate)
    assert (whole.is_from_gpu, whole.frame_indices) == (True, [0, 6, 13, 19])
    assert np.array_equal(waiting.result().frames, read_clip(clip, stretch).frames)
    assert (pool.lanes.clips, pool.lanes.declined) == (1, {})
