"""Several ranks, and what happens when they die. AVLM_KILL_TRIALS sets how many random trials run."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import closing
from functools import partial

import pytest

import avlm
from avlm.data.dataset import ClipRows
from avlm.driver import team
from avlm.driver.feed import ClipFeed
from avlm.engine.packed.runner import PackedRunner
from avlm.errors import RefusedError
from avlm.families.omni import loader as omni_loader
from avlm.media.paths import MediaRef
from avlm.runs import heartbeat
from avlm.runs.claims import Tickets, WorkList
from avlm.runs.status import read_status
from tests.support.forked_ranks import Launcher
from tests.support.inputs import hf_row, make_spec, read_rows, write_clip, write_rows
from tests.support.waiting import wait_until


@pytest.fixture
def launcher():
    with closing(Launcher()) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def long_job(tmp_path_factory, native):
    """Settings for 60 rows on 20 clips, and the predictions of an undisturbed run."""
    folder = tmp_path_factory.mktemp("long")
    clips = [write_clip(folder / f"{seed}.mp4", frames=10, seed=seed) for seed in range(20)]
    data = write_rows(folder / "rows.jsonl", [hf_row(clip, "Qué?" * n) for n in (1, 2, 3) for clip in clips])
    job = {"model_path": native, "data_path": data, "max_new_tokens": 5, "device": "cpu", "batch_size": 4}
    return job, avlm.run(**job, base_output_dir=folder).predictions.read_bytes()


def journal_lines(run_dir):
    return [line for path in run_dir.glob("rank_results/*.jsonl") for line in path.read_bytes().split(b"\n")[:-1]]


def wait_for_rows(launcher, run_dir, rows):
    wait_until(lambda: len(journal_lines(run_dir)) >= rows or not all(rank.is_alive() for rank in launcher.processes))


@pytest.mark.parametrize("seed", range(int(os.environ.get("AVLM_KILL_TRIALS", "2"))))
def test_ranks_killed_at_random_moments_lose_and_repeat_nothing(long_job, tmp_path, launcher, seed):
    (job, undisturbed), draw = long_job, random.Random(seed)
    spec = make_spec(**job, base_output_dir=tmp_path, resume=True)
    for rows in sorted(draw.sample(range(-10, 61), 3)):  # none yet: while planning or loading; all: while merging
        launcher.start(spec, ranks=draw.randint(1, 3), AVLM_LAUNCH_ID=rows)
        wait_for_rows(launcher, spec.run_dir, rows)
        time.sleep(draw.uniform(0, 0.02 if rows > 0 else 0.8))
        for process in draw.sample(launcher.processes, draw.randint(1, len(launcher.processes))):
            process.kill()
        launcher.finish()

    assert set(launcher.start(spec, ranks=draw.randint(1, 3)).finish()) == {0}
    assert (spec.run_dir / "predictions.jsonl").read_bytes() == undisturbed
    assert Counter(journal_lines(spec.run_dir)) == Counter(undisturbed.splitlines())


def test_seven_rows_are_the_same_seven_records_on_any_number_of_ranks(job, launcher):
    spec, alone = make_spec(**job, max_inference_samples=7), avlm.run(**job, max_inference_samples=7)
    expected = read_rows(alone.predictions)
    assert [record["index"] for record in expected] == list(range(7))
    for ranks in (3, 8):
        assert launcher.start(spec, ranks).finish() == [0] * ranks
        assert read_rows(alone.predictions) == expected


def stall_rank_0(run_dir):
    """Its first pass lasts until the other rank has run out of clips, however slow the machine is."""
    launch = PackedRunner.launch

    def launch_late(runner, plan):
        wait_until(lambda: os.environ["RANK"] != "0" or len(journal_lines(run_dir)) >= 48)
        return launch(runner, plan)

    PackedRunner.launch = launch_late


def test_a_fast_rank_takes_over_the_share_of_a_slow_one(long_job, tmp_path, launcher):
    job, undisturbed = long_job
    spec = make_spec(**job, base_output_dir=tmp_path)
    assert launcher.start(spec, 2, partial(stall_rank_0, spec.run_dir)).finish() == [0, 0]
    assert len(read_rows(spec.run_dir / "rank_results/rank_1.jsonl")) >= 48
    assert (spec.run_dir / "predictions.jsonl").read_bytes() == undisturbed


def die_on_row(index):
    launch = PackedRunner.launch

    def launch_or_die(runner, plan):
        if any(row.request.row == index for row, _ in plan.steps):
            os.kill(os.getpid(), signal.SIGKILL)
        return launch(runner, plan)

    PackedRunner.launch = launch_or_die


def die_preparing_row(index):
    prompt = ClipFeed._prompt

    def prompt_or_die(feed, rows, *arguments):
        if rows[0].index == index:
            os.kill(os.getpid(), signal.SIGKILL)
        prompt(feed, rows, *arguments)

    ClipFeed._prompt = prompt_or_die


@pytest.mark.parametrize("die, ranks", [(die_on_row, 2), (die_preparing_row, 1)])
def test_a_clip_that_keeps_killing_its_rank_becomes_failed_rows(long_job, tmp_path, launcher, die, ranks):
    """No launch id is given, as under a user's own torchrun: the store that outlives the ranks ties the attempts."""
    job, undisturbed = long_job
    spec = make_spec(**job, base_output_dir=tmp_path)
    crashed = [any(launcher.start(spec, ranks, partial(die, 7)).finish()) for _ in range(4)]

    assert crashed == [True, True, True, False]
    lines = (spec.run_dir / "predictions.jsonl").read_bytes().splitlines()
    assert [index for index, line in enumerate(undisturbed.splitlines()) if line != lines[index]] == [7, 27, 47]
    assert b"7.mp4: the rank crashed 3 times" in lines[7]
    assert avlm.run(**job, base_output_dir=tmp_path, resume=True).predictions.read_bytes() == undisturbed


def notice_silence_soon():
    heartbeat.DEAD_SECONDS, heartbeat.BEAT_SECONDS, team.LEAVE_SECONDS = 2, 0.1, 0
    if os.environ["RANK"] == "0":
        slow_down(0.05)
    else:
        PackedRunner.launch = lambda *_: time.sleep(0.5) or os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_that_no_launcher_notices_stops_the_run(long_job, tmp_path, launcher):
    leader, _ = launcher.start(make_spec(**long_job[0], base_output_dir=tmp_path), 2, notice_silence_soon).processes
    leader.join(60)
    assert leader.exitcode == 4


def refuse_on_rank_one():
    def refuse(*_):
        raise RefusedError("no room")

    if os.environ["RANK"] == "1":
        omni_loader.load = refuse


def test_one_ranks_refusal_ends_them_all(job, launcher):
    assert launcher.start(make_spec(**job), 2, refuse_on_rank_one).finish() == [2, 2]


def slow_down(seconds):
    launch = PackedRunner.launch
    PackedRunner.launch = lambda runner, plan: time.sleep(seconds) or launch(runner, plan)


def test_a_stop_file_ends_all_ranks_and_the_same_launch_goes_on(long_job, tmp_path, launcher):
    job, undisturbed = long_job
    spec, stop_file = make_spec(**job, base_output_dir=tmp_path), tmp_path / "stop"
    launcher.start(spec, 2, partial(slow_down, 0.2), AVLM_LAUNCH_ID="job", AVLM_STOP_FILE=stop_file)
    wait_for_rows(launcher, spec.run_dir, 1)
    assert read_status(spec.run_dir).state == "running"
    with pytest.raises(RefusedError, match="another run is writing"):
        avlm.run(**job, base_output_dir=tmp_path)
    stop_file.touch()
    assert launcher.finish() == [4, 4]
    assert read_status(spec.run_dir).left > 0

    assert avlm.run(**job, base_output_dir=tmp_path, resume=True).failed == 0  # by hand, while the job waits
    assert launcher.start(spec, 1, AVLM_LAUNCH_ID="job").finish() == [0]
    assert Counter(journal_lines(spec.run_dir)) == Counter(undisturbed.splitlines())
    assert not (spec.run_dir / "previous").exists()


def test_costly_clips_are_claimed_first_and_only_once(tmp_path):
    for name, size in {"small": 10, "large": 100, "busy": 10, "done": 999}.items():
        (tmp_path / name).write_bytes(bytes(size))
    rows = {"small": [0, 1], "large": [2], "busy": range(3, 9), "done": [9]}
    groups = [ClipRows((MediaRef(str(tmp_path / name)),), indices) for name, indices in rows.items()]
    work = WorkList.unpack(WorkList.plan(groups, b"\1" + bytes(8) + b"\1", {}, False).pack())
    next_ticket = iter(range(1, 99))
    ranks = [Tickets(len(work.clips), lambda _: next(next_ticket), replicas=2) for _ in range(2)]
    places = [ranks[turn % 2].take(waiting=0, needed_now=True) for turn in range(5)]
    assert places == [0, 1, 2, None, None]
    assert [work.claim(place, groups, False).indices for place in places[:3]] == [[2], [3, 4, 5, 6, 7, 8], [1]]
