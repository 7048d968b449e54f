import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from avlm.config.environment import missing_variables
from avlm.errors import RefusedError, RunError
from avlm.launch.child import call_in_child, call_with
from avlm.text_files import open_text
from tests.launch.site import CHECKOUT
from tests.support.waiting import wait_until


def test_only_the_child_gets_the_variables_that_megatron_needs(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    read = partial(os.getenv, "NVIDIA_TF32_OVERRIDE")
    assert call_with(missing_variables("megatron", "float32"), read) == "0"
    assert read() is None
    assert call_with(missing_variables("megatron", "bfloat16"), os.getpid) == os.getpid()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert "NVIDIA_TF32_OVERRIDE" not in missing_variables("megatron", "float32")


def read(path):
    with open_text(path) as file:
        return file.read()


def test_a_refusal_and_a_crash_reach_the_parent(tmp_path):
    with pytest.raises(RefusedError, match="can't read"):
        call_in_child(partial(read, tmp_path / "absent"), {})
    with pytest.raises(RunError, match="ended with status -9"):
        call_in_child(partial(signal.raise_signal, signal.SIGKILL), {})


def test_a_child_can_read_the_pipe_of_a_shell():
    source, sink = os.pipe()
    with os.fdopen(source), os.fdopen(sink, "w") as file:
        os.set_inheritable(source, True)
        file.write("rows")
        file.close()
        assert call_in_child(partial(read, Path(f"/dev/fd/{source}")), {}) == "rows"


INTERRUPTED_TWICE = """
import os, pathlib, signal, time
try:
    pathlib.Path("waiting").touch()
    time.sleep(60)
    os._exit(1)
finally:
    os.kill(os.getpid(), signal.SIGTERM)  # as Slurm's comes beside the parent's
    time.sleep(0.2)
    pathlib.Path("cleaned up").touch()
"""


@pytest.mark.parametrize("handling", ["interrupt_on_signals()", "signal.signal(signal.SIGTERM, lambda *_: sys.exit())"])
def test_an_interrupted_parent_lets_its_child_clean_up(tmp_path, handling):
    program = f"""
import signal, sys
from functools import partial
from avlm.launch.child import call_in_child
from avlm.processes import interrupt_on_signals
{handling}
call_in_child(partial(exec, {INTERRUPTED_TWICE!r}), {{}})
"""
    variables = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=variables) as parent:
        wait_until((tmp_path / "waiting").exists)
        parent.terminate()
    assert (tmp_path / "cleaned up").exists()
