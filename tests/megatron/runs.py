"""Runs the same rows on engine megatron and on the fast engine, and compares their logits."""

import faulthandler
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import torch.distributed as dist
import typer
from typer.testing import CliRunner

import avlm
from avlm.cli.check import check
from avlm.engine.packed.runner import PackedRunner
from avlm.errors import ExitStatus
from tests.support.forked_ranks import Launcher
from tests.support.inputs import job_of, read_rows

ON_GPU = torch.cuda.is_available()
# Ranks share the GPU, over gloo. The fast engine stays on the CPU, as the reference.
DEVICE = "cuda:0" if ON_GPU else "cpu"
MEGATRON = {"engine": "megatron", "device": DEVICE}
RECORD_TO = "AVLM_TEST_RECORD_TO"
TOLERANCE = 5e-4  # Megatron's vision tower has the tanh form of GELU
HANG_SECONDS = 600
TP, EP, ETP = "tensor_model_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"


class LogitsFiles:
    def __init__(self, folder):
        self._folder, self._steps = folder, Counter()

    def __call__(self, key, logits):
        index = key[0] if isinstance(key, tuple) else key  # a run's keys name the sample too
        torch.save(logits.float().cpu().clone(), self._folder / f"{index}-{self._steps[index]}.pt")
        self._steps[index] += 1


class Run:
    """A run's folder. Each way to start it returns the run."""

    def __init__(self, folder, values):
        folder.mkdir(exist_ok=True)
        self.folder, self.values = folder, values | {"base_output_dir": folder}

    def on_the_fast_engine(self):
        launch, observer = PackedRunner.launch, LogitsFiles(self.folder)

        def launch_observed(runner, plan):
            runner._observer = observer
            return launch(runner, plan)

        with patch.object(PackedRunner, "launch", launch_observed):
            avlm.run(**self.values)
        return self

    def on_megatron(self, ranks=1, status=0, prepare=None, nodes=1, **changes):
        """In forked ranks, which saves most of a run's time. Each calls `prepare` first."""
        job = job_of(**self.values | MEGATRON | changes)
        with closing(Launcher()) as launcher:
            launcher.start(job, ranks, partial(_with_stand_ins, prepare), nodes, **{RECORD_TO: self.folder})
            statuses = launcher.finish()
        # After a crash, the other ranks may be ended before they notice it.
        assert status in statuses if status == ExitStatus.CRASHED else statuses == [status] * ranks, statuses
        return self

    def refusal(self, ranks, **changes):
        """What the ranks printed, all of which must have refused."""
        messages = self.folder / "messages.txt"
        self.on_megatron(ranks, ExitStatus.REFUSED, partial(_print_to, messages), **changes)
        return messages.read_text()

    def options(self, **changes):
        return [f"--set={key}={value}" for key, value in (self.values | changes).items()]

    def by_command(self, **changes):
        command = [sys.executable, "-m", "avlm", "run", *self.options(**MEGATRON, max_restarts=0, **changes)]
        path = os.pathsep.join(map(str, [Path(__file__).parent / "site", *sys.path]))
        variables = os.environ | {"PYTHONPATH": path, RECORD_TO: str(self.folder)}
        del variables["TRITON_F32_DEFAULT"], variables["NVIDIA_TF32_OVERRIDE"]  # the launcher is to set them
        subprocess.run(command, env=variables, check=True, timeout=HANG_SECONDS)
        return self

    @property
    def records(self):
        return read_rows(self.folder / "infer/predictions.jsonl")

    def logits(self, record):
        steps = range(record["generated_tokens"])
        return torch.stack([torch.load(self.folder / f"{record['index']}-{step}.pt") for step in steps])

    def noted(self, kind, rank=0):
        lines = map(str.split, (self.folder / f"rank{rank}.log").read_text().splitlines())
        return [int(number) for name, number in lines if name == kind]


def check_against(reference, options):
    """The exit status of `avlm check --against`, and what it printed."""
    app = typer.Typer()
    app.command()(check)
    result = CliRunner().invoke(app, [f"--against={reference}", *options], catch_exceptions=False)
    return result.exit_code, result.stdout


def _call(name, *arguments):
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)  # a pool waits for a hung worker, whatever its timeout
    _with_stand_ins()
    try:
        return pkgutil.resolve_name(f"{__package__}.{name}")(*arguments)
    except Exception as error:  # Megatron's own kinds can't be unpickled without it
        raise RuntimeError(repr(error)) from error


def _with_stand_ins(then=None):
    import_module("tests.megatron.recording")
    if then:
        then()


def _print_to(messages):
    sys.stderr = messages.open("a", buffering=1)


def _call_as_rank(store, rank, ranks, *call):
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    try:
        return _call(*call)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # the pool then ends the ranks that wait for this one


def with_bridge(name, *arguments):
    """Calls a function of this package in a process that has Bridge and the stand-ins, so that this one has neither."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_call, name, *arguments).result()


def on_ranks(ranks, name, *arguments):
    """As `with_bridge`, on all ranks of a process group. Returns the first rank's result."""
    with TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, multiprocessing.get_context("forkserver")) as pool:
        calls = [pool.submit(_call_as_rank, f"{folder}/store", rank, ranks, name, *arguments) for rank in range(ranks)]
        return calls[0].result()


def largest_gap(run, other):
    """Over every step of every answered row. The records must be the same."""
    assert run.records == other.records
    answered = [record for record in run.records if record["error"] is None]
    assert sum(record["generated_tokens"] for record in answered) >= 3 * len(answered) > 0
    gap = max(float((run.logits(record) - other.logits(record)).abs().max()) for record in answered)
    print(f"largest gap between logits: {gap:.1e}")
    return gap
