"""What ranks prove before the load. The ranks are real, and each is told that it has a node of its own."""

import os
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from avlm.driver import fitness, placement
from avlm.engine.replica import Replica
from avlm.families.omni import loader as omni_loader
from avlm.inference.common.models import find_family
from tests.driver.test_ranks import slow_down, wait_for_rows
from tests.launch.site import CHECKOUT
from tests.support.forked_ranks import Launcher
from tests.support.inputs import make_spec, read_rows

SPLIT = {"expert_model_parallel_size": 2}


def watch_and_spoil(folder, spoil):
    sys.stderr = (folder / f"said_{os.environ['RANK']}").open("w", buffering=1)
    omni_loader.load = lambda *_: (folder / "loaded").touch()
    spoil()


@pytest.fixture
def refusal(job, tmp_path):
    """Runs two nodes that both must refuse alike and load nothing, and gives their message."""

    def refusal(spoil, **changes):
        with closing(Launcher()) as launcher:
            launcher.start(make_spec(**job | changes), 2, partial(watch_and_spoil, tmp_path, spoil), nodes=2)
            assert launcher.finish() == [2, 2]
        assert not (tmp_path / "loaded").exists()
        (message,) = {path.read_text() for path in tmp_path.glob("said_*")}
        return message

    return refusal


def enter_own_disk(folder):
    fitness.APPEAR_SECONDS = 0.2
    os.chdir(folder / os.environ["SLURMD_NODENAME"])


@pytest.mark.parametrize("is_writable, problem", [(True, "is not the folder that rank 0 has"), (False, "can't write")])
def test_a_node_that_does_not_share_the_run_folder_is_named(refusal, tmp_path, is_writable, problem):
    for node in ("n1", "n2"):
        (tmp_path / node).mkdir()
    if not is_writable:  # not even to root
        (tmp_path / "n2/out").touch()
    message = refusal(partial(enter_own_disk, tmp_path), base_output_dir="/proc/self/cwd/out")
    assert message.startswith("rank 1: node n2: ")
    assert problem in message
    assert "set base_output_dir" in message
    assert not list(tmp_path.rglob("mark_*"))


def lose_what_the_second_node_sends():
    fitness.CONNECT_SECONDS["gloo"] = 0.5
    if os.environ["RANK"] == "1":
        dist.init_process_group = lambda *_, **__: threading.Event().wait()


def test_a_replica_whose_ranks_never_hear_each_other_is_refused_and_does_not_hang(refusal):
    message = refusal(lose_what_the_second_node_sends, **SPLIT)
    assert "no answer in 0.5 s" in message
    assert "GLOO_SOCKET_IFNAME" in message


def die_in_the_rehearsal_as_the_first_rank():
    if os.environ["RANK"] == "0":
        dist.all_reduce = lambda *_: os._exit(9)


def test_a_rank_that_dies_in_the_rehearsal_is_no_cause_to_refuse(job):
    with closing(Launcher()) as launcher:
        launcher.start(make_spec(**job | SPLIT), 2, die_in_the_rehearsal_as_the_first_rank, nodes=2)
        first, second = launcher.processes
        first.join(90)
        second.join(2)  # a refusal would end it well within this, and its node would never restart
        assert launcher.finish() == [9, 4]


def give_the_second_node_a_device_that_cannot_compute():
    if os.environ["RANK"] == "1":
        placement._device = lambda *_: torch.device("meta")


def test_no_node_loads_while_another_cannot_compute(refusal):
    message = refusal(give_the_second_node_a_device_that_cannot_compute)
    assert message.startswith(f"rank 1: node n2: torch {torch.__version__} can't compute on meta")


@pytest.mark.parametrize(
    "changes, expected",
    [({}, True), ({"engine": "megatron"}, True), ({"engine": "plain"}, False), ({"model_name": "hf_vlm"}, False)],
)
def test_triton_is_asked_only_of_runs_that_use_it(job, changes, expected):
    usual, spec = make_spec(**job), make_spec(**job | changes)
    assert fitness.uses_triton(spec, find_family(spec), find_family(usual).inspect(usual)) == expected


def remember_that_the_stop_file_was_missing():
    exists = Path.exists
    Path.exists = lambda path, **options: path.name != "stop" and exists(path, **options)
    slow_down(0.2)


def test_the_stop_file_is_seen_through_a_stale_nfs_cache(job, tmp_path):
    spec = make_spec(**job, batch_size=1)
    with closing(Launcher()) as launcher:
        launcher.start(spec, 1, remember_that_the_stop_file_was_missing, AVLM_STOP_FILE=tmp_path / "stop")
        wait_for_rows(launcher, spec.run_dir, 1)
        (tmp_path / "stop").touch()
        assert launcher.finish() == [4]


def test_gpu_nccl_can_connect_again_after_a_rehearsal(gpu):
    for _ in range(2):
        steps = Replica(use_nccl=True).rehearsal(dist.HashStore(), gpu)
        assert [library for library, _ in steps] == ["gloo", "NCCL"]
        for _, step in steps:
            fitness._call_within(120, step)
        assert not dist.is_initialized()


@pytest.fixture
def run_on_gpu(gpu, job, tmp_path):
    """`avlm run`, with an empty compile cache."""

    def run(*flags, **variables):
        settings = [f"--set={key}={value}" for key, value in (job | {"device": "cuda", "batch_size": 4}).items()]
        variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "SLURMD_NODENAME": "n1"} | variables
        command = [sys.executable, "-m", "avlm", "run", *settings, *flags]
        done = subprocess.run(command, cwd=CHECKOUT, env=variables, capture_output=True, text=True)
        return done.returncode, " ".join(done.stderr.split())

    return run


def test_gpu_run_without_a_compiler_is_refused_and_not_restarted(run_on_gpu, job):
    status, said = run_on_gpu("--set=max_restarts=2", CC="/nonexistent")
    assert status == 2, said
    assert "node n1: Triton can't run a kernel on cuda:0: CC is '/nonexistent'" in said
    assert "restarted" not in said
    assert not job["base_output_dir"].exists()


def test_gpu_run_with_a_wrong_libcuda_is_refused(run_on_gpu, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("no library")  # past an empty folder, the linker might find the real one
    status, said = run_on_gpu(TRITON_LIBCUDA_PATH=str(tmp_path))
    assert status == 2, said
    assert "set TRITON_LIBCUDA_PATH" in said


def test_gpu_run_passes_the_proof_from_an_empty_cache(run_on_gpu, job):
    status, said = run_on_gpu()
    assert status == 0, said
    assert len(read_rows(job["base_output_dir"] / "infer/predictions.jsonl")) == 12
