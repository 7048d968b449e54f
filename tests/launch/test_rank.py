import os
import resource
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from avlm.errors import RunError
from avlm.launch.slurm.job_folder import JobFolder
from avlm.launch.torchrun import SETTINGS_FILE, run_ranks
from avlm.runs.job import JobSpec
from tests.launch.site import CHECKOUT
from tests.slurm.cluster import wait_until
from tests.support.inputs import make_spec
from tests.support.waiting import is_alive

TERMINATED_TWICE = """
import runpy, signal, sys, types

def run_inference(settings):
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.raise_signal(signal.SIGTERM)
        print("cleaned up")

sys.modules["avlm.inference.common.run_inference"] = types.SimpleNamespace(run_inference=run_inference)
runpy.run_module("avlm.launch.rank", run_name="__main__")
"""


def test_a_rank_that_slurm_and_torchrun_both_terminate_still_cleans_up(tmp_path):
    (tmp_path / SETTINGS_FILE).write_text(JobSpec.of(make_spec()).model_dump_json())
    command = [sys.executable, "-c", TERMINATED_TWICE, tmp_path, str(os.getpid())]
    rank = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert (rank.returncode, rank.stdout) == (4, "cleaned up\n"), rank.stderr


STANDS_IN_FOR_TORCHRUN = """
import os, subprocess, sys
subprocess.run([sys.executable, "-m", "avlm.launch.rank", sys.argv[1], sys.argv[1], str(os.getpid())])
"""


def test_a_rank_whose_libraries_changed_ends_its_node_since_the_others_would_wait(tmp_path):
    job = JobFolder(tmp_path)
    job.settings.write_text(JobSpec.of(make_spec()).model_dump_json())
    (tmp_path / "recorded").write_text("{}")
    job.libraries.symlink_to("recorded")
    place = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "MASTER_PORT": "0"}
    command = [sys.executable, "-c", STANDS_IN_FOR_TORCHRUN, tmp_path]
    torchrun = subprocess.run(command, cwd=CHECKOUT, env=os.environ | place | {"SLURMD_NODENAME": "n2"})
    assert torchrun.returncode == -signal.SIGTERM
    assert job.refusal.read_text().startswith("node n2: the job's libraries have changed")


INTERRUPTED_IN_A_FINALISER = """
import signal, time
from avlm.processes import interrupt_on_signals

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

interrupt_on_signals()
try:
    Garbage()
    time.sleep(30)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_a_signal_that_lands_in_a_finaliser_is_not_lost():
    process = subprocess.run([sys.executable, "-c", INTERRUPTED_IN_A_FINALISER], cwd=CHECKOUT, capture_output=True)
    assert (process.stdout, process.stderr) == (b"interrupted\n", b"")


# Holds a child at the import of one module, until a file `go` appears beside this one.
SLOW_IMPORT = """
import os, pathlib, sys, time
here = pathlib.Path(__file__).parent

def hold(event, arguments):
    if event == "import" and arguments[0] == os.environ["HELD_AT"]:
        (here / f"{os.getpid()}.held").touch()
        deadline = time.monotonic() + 120
        while not (here / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.05)

if "-m" in sys.orig_argv and "avlm.launch.child" not in sys.orig_argv:
    sys.addaudithook(hold)
"""
START_RANKS = """
from avlm.config.spec import RunSpec
from avlm.launch.torchrun import run_ranks
from avlm.runs.job import JobSpec

spec = RunSpec.from_keys(dict(model_path="a/b", data_path="rows.jsonl", video_root=".", base_output_dir="."), {})
run_ranks(JobSpec.of(spec), 2)
"""
START_A_WORKER_THAT_WILL_HANG = """
import signal
from avlm.media import pool
from avlm.media.worker import send
worker = pool._Worker(niceness=0)
send(worker.connection, (eval, "__import__('signal').pause()", {}))
print(flush=True)
signal.pause()
"""


@pytest.fixture
def orphans(tmp_path):
    """Runs a program, kills it while its children import a module, and returns those."""
    children = []

    def orphans(program, held_at, count, reports_ready=False):
        (tmp_path / "sitecustomize.py").write_text(SLOW_IMPORT)
        variables = os.environ | {"PYTHONPATH": f"{tmp_path}:{CHECKOUT}", "HELD_AT": held_at, "TMPDIR": str(tmp_path)}
        with subprocess.Popen([sys.executable, "-c", program], env=variables, stdout=subprocess.PIPE) as parent:
            try:
                if reports_ready:
                    parent.stdout.readline()
                wait_until(lambda: len(list(tmp_path.glob("*.held"))) == count or parent.poll() is not None)
                children.extend(int(path.stem) for path in tmp_path.glob("*.held"))
            finally:
                parent.kill()
        assert len(children) == count
        return children

    yield orphans
    for child in filter(is_alive, children):
        psutil.Process(child).kill()


def test_ranks_end_with_a_launcher_that_is_killed_while_they_import(orphans):
    ranks = orphans(START_RANKS, held_at="torch", count=2)
    wait_until(lambda: not any(map(is_alive, ranks)))


def test_a_decode_worker_ends_if_its_rank_was_killed_before_it_could_ask_to_die_with_it(orphans, tmp_path):
    (worker,) = orphans(START_A_WORKER_THAT_WILL_HANG, held_at="avlm.errors", count=1, reports_ready=True)
    (tmp_path / "go").touch()
    wait_until(lambda: not is_alive(worker))


def test_a_full_tmpdir_is_named(tmp_path, monkeypatch):
    import torch.distributed.run  # noqa: F401 (it may write its bytecode, which needs room)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(RunError, match=f"can't write to {tmp_path}: File too large; .* TMPDIR"):
            run_ranks(JobSpec.of(make_spec()), 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
