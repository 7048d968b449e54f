"""A node's first program: `python enter.py ENVIRONMENT_FILE COMMAND...`. It makes avlm usable and becomes the command.

It runs by its path and on the standard library alone, because an image lacks avlm's dependencies until it has run.
The command `python` stands for this interpreter.
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import runpy
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote, urlparse

PACKAGE = Path(__file__).resolve().parents[2]
REFUSED = 2
UCX_LIBRARIES = "/opt/hpcx/ucx/lib"  # NGC's torch needs these, and not the system's
APPTAINER_LIBRARIES = "/.singularity.d/libs"  # where --nv puts the host's driver
OLDEST_TORCH, FIRST_UNSUPPORTED_TORCH = (2, 11), (2, 15)  # as in pyproject.toml, which a job doesn't have
_variables = dict(os.environ)  # noqa: TID251 (the command's, as they are built up)


class UnfitNodeError(Exception):
    """This node can't run avlm."""


def main(environment_file: str, program: str, *arguments: str) -> NoReturn:
    plan = json.loads(Path(environment_file).read_bytes())
    try:
        _prepare(plan)
    except UnfitNodeError as error:
        message = f"node {_variables.get('SLURMD_NODENAME') or platform.node()}: {error}"
        print(f"error: {message}", file=sys.stderr)
        if refusal_file := plan.get("refusal_file"):
            with contextlib.suppress(OSError):
                Path(refusal_file).write_text(message, encoding="utf-8", errors="replace")
        sys.exit(REFUSED)
    program = sys.executable if program == "python" else program
    os.execvpe(program, [program, *arguments], _variables)


def _prepare(plan: dict[str, Any]) -> None:
    _variables.update(plan["variables"])  # in a container, the image's own values have replaced the job's
    if plan["in_container"]:
        _variables.update(TMPDIR="/tmp", TEMP="/tmp", TMP="/tmp")
        if Path(UCX_LIBRARIES).is_dir():
            _put_first("LD_LIBRARY_PATH", UCX_LIBRARIES)
    if Path(APPTAINER_LIBRARIES, "libcuda.so.1").exists() and not _variables.get("TRITON_LIBCUDA_PATH"):
        _variables["TRITON_LIBCUDA_PATH"] = APPTAINER_LIBRARIES  # an NGC image's linker cache names an absent one
    if sys.version_info < (3, 11) or importlib.util.find_spec("torch") is None:
        raise UnfitNodeError(f"{sys.executable} is not Python 3.11 or later with torch; set JOB_PYTHON to one that is")
    _require_supported_torch()
    if plan["overlay"]:
        with _writing_to(Path(plan["overlay"]["folder"])):
            install_once(plan["overlay"])
        _put_first("PYTHONPATH", plan["overlay"]["folder"])
    with _writing_to(Path(plan["scratch"])):
        _offer_avlm(Path(plan["scratch"]))


def _require_supported_torch() -> None:
    """By its first two numbers, since NGC's builds call themselves pre-releases."""
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:  # a source tree on the path
        return
    if not OLDEST_TORCH <= tuple(map(int, re.findall(r"\d+", version)[:2])) < FIRST_UNSUPPORTED_TORCH:
        needed = "torch>={}.{},<{}.{}".format(*OLDEST_TORCH, *FIRST_UNSUPPORTED_TORCH)
        raise UnfitNodeError(
            f"{sys.executable} has torch {version}, and avlm needs {needed}; "
            "set CONTAINER_IMAGE or JOB_PYTHON to one that has it"
        )


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnfitNodeError(f"can't write to {folder}: {error.strerror}") from None


def _offer_avlm(scratch: Path) -> None:
    """As a module and as a command. A link brings the package alone, without the login node's packages beside it."""
    scratch.mkdir(mode=0o700, exist_ok=True)
    for name in ("bin", "lib"):
        (scratch / name).mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (scratch / "lib/avlm").symlink_to(PACKAGE)
    (scratch / "bin/avlm").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m avlm "$@"\n')
    (scratch / "bin/avlm").chmod(0o700)
    _put_first("PYTHONPATH", str(scratch / "lib"))
    _put_first("PATH", str(scratch / "bin"))
    _variables["AVLM_PYTHON"] = sys.executable


def install_once(overlay: dict[str, Any]) -> None:
    folder = Path(overlay["folder"])
    if folder.exists():
        return
    version, arch = "{}.{}".format(*sys.version_info), platform.machine()
    if (version, arch) != (overlay["python_version"], overlay["arch"]):
        raise UnfitNodeError(
            f"the overlay's wheels are for Python {overlay['python_version']} on {overlay['arch']}, which the image "
            f"doesn't have; set CONTAINER_PYTHON_VERSION={version} and CONTAINER_ARCH={arch}"
        )
    if not Path(overlay["wheels"]).exists():
        raise UnfitNodeError(f"the overlay and its wheels, {overlay['wheels']}, are gone; submit again to fetch them")
    build_once = runpy.run_path(str(PACKAGE / "whole_folders.py"))["build_once"]  # avlm is not importable yet
    build_once(folder, lambda draft: _install(overlay, draft))


def _install(overlay: dict[str, Any], target: Path) -> None:
    """Only what the image lacks or has too old, since its torch may be built against its own numpy."""
    wheels = Path(overlay["wheels"])
    missing = _missing(wheels, overlay["requirements"]) + _missing(wheels, overlay["without_dependencies"], "--no-deps")
    names = ", ".join("-".join(wheel.name.split("-")[:2]) for wheel in missing)
    print(f"preparing the overlay {overlay['folder']} with {names or 'nothing'}", file=sys.stderr)
    if missing:
        _pip_install(wheels, "--no-deps", f"--target={target}", *map(str, missing))


def _missing(wheels: Path, requirements: list[str], *options: str) -> list[Path]:
    if not requirements:
        return []
    report = json.loads(_pip_install(wheels, "--dry-run", "--report=-", *options, *requirements))
    return [wheels / Path(unquote(urlparse(item["download_info"]["url"]).path)).name for item in report["install"]]


def _pip_install(wheels: Path, *arguments: str) -> str:
    pip = next(wheels.glob("pip-*.whl")) / "pip"
    options = ["--isolated", "--quiet", "--no-cache-dir", "--no-index", f"--find-links={wheels.as_uri()}"]
    done = subprocess.run(  # -I: later jobs won't have this submitter's PYTHONPATH or ~/.local
        [sys.executable, "-I", str(pip), "install", *options, *arguments],
        env={**_variables, "PIP_CONFIG_FILE": os.devnull},  # NGC images pin their old versions in pip's config
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise UnfitNodeError(f"pip could not prepare the overlay from {wheels}:\n{done.stderr.strip()}")
    return done.stdout


def _put_first(variable: str, folder: str) -> None:
    _variables[variable] = os.pathsep.join(filter(None, [folder, _variables.get(variable)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
