"""Proves that Triton can compile and run a kernel here, and otherwise finds out what it lacks."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import torch

from avlm.config.environment import variables
from avlm.engine.kernels import kernels_for, twins
from avlm.errors import NO_ROOM, RefusedError, describe

PROBE_BYTES = 4 << 20


def require_triton(device: torch.device) -> None:
    """Most of its time goes to starting Triton, which the engine's first kernel then needn't do."""
    try:
        _require_usable_cache()
        values = torch.arange(-8.0, 8.0).view(1, -1)
        result = kernels_for(device).squared_relu(values.to(device, copy=True))
        torch.testing.assert_close(result.cpu(), twins.squared_relu(values))
    except RefusedError:
        raise
    except Exception as error:  # the compiler, the linker and the driver each fail in their own way
        raise RefusedError(f"Triton can't run a kernel on {device}: {find_mend(error)}. ({describe(error)})") from None


def _require_usable_cache() -> None:
    """The cache may hold this one kernel already, and have no room for the engine's."""
    from triton import knobs

    folder, mend = Path(knobs.cache.dir), "set TRITON_CACHE_DIR to another folder, best on the node's own disk"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(PROBE_BYTES))
    except OSError as error:
        raise RefusedError(f"Triton can't write to its cache {folder}: {error.strerror}; {mend}") from None
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise RefusedError(f"Triton can't load code from its cache {folder}, which is mounted noexec; {mend}")


def find_mend(error: Exception) -> str:
    """Looks for itself, since the error seldom holds more than the compiler's exit status."""
    if isinstance(error, ImportError) and error.name == "triton":
        return "it is not installed; install the Triton that this torch requires, or use another image"
    if getattr(error, "errno", None) in NO_ROOM:
        return "there is no room to compile; free some, or set TMPDIR and TRITON_CACHE_DIR to another disk"
    if not any(map(shutil.which, [variables["CC"]] if "CC" in variables else ["gcc", "clang"])):
        lack = f"CC is {variables['CC']!r}, which is no program" if "CC" in variables else "there is no gcc or clang"
        return f"{lack}; set CC to a C compiler, or use an image that has one"
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).exists():
        return f"{header} is missing; install Python's headers (python3-dev), or use a Python or image that has them"
    if not _finds_libcuda():
        return "it finds no usable libcuda.so.1; set TRITON_LIBCUDA_PATH to the folder that has the driver's"
    if isinstance(error, subprocess.CalledProcessError):
        return "the C compiler failed, and the log has its message; set CC to one that works, or use another image"
    return "use an image whose torch and Triton suit this GPU and its driver"


def _finds_libcuda() -> bool:
    try:
        from triton.backends.nvidia.driver import libcuda_dirs

        libraries = [Path(folder, "libcuda.so.1") for folder in libcuda_dirs()]
        return any(library.is_file() and _is_compiled(library) for library in libraries)
    except (AssertionError, OSError, subprocess.CalledProcessError):  # it asserts that ldconfig names one
        return False
    except ImportError:  # a Triton this broken lacks more than a library
        return True


def _is_compiled(library: Path) -> bool:
    """An image may hold an empty file where a container runtime once mounted the driver."""
    with library.open("rb") as file:
        return file.read(4) == b"\x7fELF"
