"""The mends for a Triton that can't compile. tests/driver/test_fitness.py has the same failures on a GPU."""

import resource
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch

from avlm.engine.kernels.toolchain import find_mend, require_triton
from avlm.errors import RefusedError

driver = pytest.importorskip("triton.backends.nvidia.driver", reason="needs Triton")
CPU = torch.device("cpu")
FAILED = subprocess.CalledProcessError(1, "gcc")


@pytest.fixture(autouse=True)
def sound_toolchain(tmp_path, monkeypatch):
    """Python stands in for the compiled files, which are only looked at."""
    shutil.copy(sys.executable, tmp_path / "libcuda.so.1")
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(driver, "libcuda_dirs", driver.libcuda_dirs.__wrapped__)  # without its memory


def test_what_is_in_place_is_not_blamed():
    assert "the C compiler failed" in find_mend(FAILED)
    assert "suit this GPU" in find_mend(RuntimeError("ptxas: unknown target"))
    assert "set TMPDIR" in find_mend(OSError(28, "No space left on device"))


def test_a_missing_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "/nonexistent")
    assert find_mend(FAILED).startswith("CC is '/nonexistent', which is no program; set CC")
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_mend(FAILED).startswith("there is no gcc or clang; set CC")


def test_missing_headers(tmp_path):
    (tmp_path / "Python.h").unlink()
    assert "Python.h is missing" in find_mend(FAILED)


def test_a_libcuda_that_is_empty_or_absent(tmp_path):
    (tmp_path / "libcuda.so.1").write_bytes(b"")
    assert "set TRITON_LIBCUDA_PATH" in find_mend(FAILED)
    (tmp_path / "libcuda.so.1").unlink()
    assert "set TRITON_LIBCUDA_PATH" in find_mend(FAILED)


def test_a_cache_that_is_full_or_cannot_be_made(tmp_path):
    require_triton(CPU)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(RefusedError, match="File too large; set TRITON_CACHE_DIR"):
            require_triton(CPU)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (tmp_path / "cache").rmdir()
    (tmp_path / "cache").touch()
    with pytest.raises(RefusedError, match=f"can't write to its cache {tmp_path}/cache"):
        require_triton(CPU)
