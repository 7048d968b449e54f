import subprocess
import sys

from avlm.launch.torchrun import SETTINGS_FILE
from tests.launch.site import CHECKOUT
from tests.support.inputs import make_settings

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
    (tmp_path / SETTINGS_FILE).write_text(make_settings().freeze())
    command = [sys.executable, "-c", TERMINATED_TWICE, tmp_path]
    rank = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert (rank.returncode, rank.stdout) == (4, "cleaned up\n"), rank.stderr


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
