"""Finds Megatron-Bridge, or clones it, and imports it."""

import re
import subprocess
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from avlm.config.environment import BRIDGE_BOOTSTRAP, BRIDGE_ROOT, folder_in, is_on
from avlm.console import say, warn
from avlm.errors import RefusedError, describe
from avlm.whole_folders import build_once

REPOSITORY, TAG = "https://github.com/NVIDIA-NeMo/Megatron-Bridge.git", "v0.8.0"
IN_CONTAINERS = Path("/opt/Megatron-Bridge")
RELEASES = {"bridge": "0.8", "core": "0.21"}
_SOURCE_FOLDERS = ("src", "3rdparty/Megatron-LM")  # of a checkout: Bridge, and the megatron-core that goes with it
_HOW_TO_GET_IT = (
    "On Python 3.12, install avlm's megatron extra and then `pip install --no-deps megatron-bridge==0.8.0`. "
    f"Or set {BRIDGE_ROOT} to a checkout of {TAG}, or {BRIDGE_BOOTSTRAP}=1 to have one cloned under CACHE_DIR. "
    "Bridge also needs Transformer Engine and mamba-ssm; see docs/megatron.md."
)


def find_bridge() -> str:
    """Puts it on Python's path. Returns what was found, for the run's record."""
    if root := _checkout():
        if not (root / "src/megatron/bridge").is_dir():
            raise RefusedError(f"{root} is not a checkout of Megatron-Bridge: it has no src/megatron/bridge")
        sys.path[:0] = [str(root / folder) for folder in _SOURCE_FOLDERS if (root / folder / "megatron").is_dir()]
    return ", ".join(_require_release(package) for package in RELEASES)


def import_bridge() -> str:
    found = find_bridge()
    try:
        with redirect_stdout(sys.stderr):
            import_module("megatron.bridge.training.model_load_save")
    except Exception as error:  # a missing native library raises several kinds
        raise RefusedError(f"found {found}, but the import fails ({describe(error)}). {_HOW_TO_GET_IT}") from None
    return found


def _checkout() -> Path | None:
    """None if Bridge is to come from the Python environment."""
    if root := folder_in(BRIDGE_ROOT):
        if is_on(BRIDGE_BOOTSTRAP):
            warn(f"{BRIDGE_BOOTSTRAP} has no effect, as {BRIDGE_ROOT} is set")
        return root
    if is_on(BRIDGE_BOOTSTRAP):
        return _bootstrap()
    return IN_CONTAINERS if _folder_of("bridge") is None and IN_CONTAINERS.is_dir() else None


def _folder_of(package: str) -> Path | None:
    """Without importing the package, which takes long and, for Bridge 0.5, fails beside our transformers."""
    try:
        folders = [Path(folder, package) for folder in import_module("megatron").__path__]
    except ImportError:
        return None
    return next((folder for folder in folders if (folder / "package_info.py").is_file()), None)


def _require_release(package: str) -> str:
    folder, needed = _folder_of(package), f"engine megatron needs megatron-{package} {RELEASES[package]}"
    if folder is None:
        raise RefusedError(f"{needed}, which is not installed. {_HOW_TO_GET_IT}")
    numbers = re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", (folder / "package_info.py").read_text(), re.MULTILINE)
    if ".".join(numbers[:2]) != RELEASES[package]:
        problem = f"{needed}, but {folder} is {'.'.join(numbers)}"
        raise RefusedError(f"{problem}. Checkpoints that Bridge 0.5 wrote run in 0.8. {_HOW_TO_GET_IT}")
    return f"megatron-{package} {'.'.join(numbers)} in {folder}"


def _bootstrap() -> Path:
    cache = folder_in("CACHE_DIR")
    if cache is None:
        raise RefusedError(f"{BRIDGE_BOOTSTRAP} needs CACHE_DIR, the folder to keep the checkout under")
    checkout = cache / "avlm" / f"Megatron-Bridge-{TAG}"

    def clone(draft: Path) -> None:
        say(f"cloning Megatron-Bridge {TAG} to {checkout}")
        options = ["--quiet", "--depth=1", "--recurse-submodules", "--shallow-submodules", f"--branch={TAG}"]
        subprocess.run(["git", "clone", *options, REPOSITORY, draft], check=True, capture_output=True, text=True)

    try:
        build_once(checkout, clone)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = " ".join(str(getattr(error, "stderr", None) or error).split())
        raise RefusedError(
            f"can't clone {TAG} of {REPOSITORY} to {checkout}: {cause}. On a machine that can, run "
            f"`git clone --recurse-submodules --branch {TAG} {REPOSITORY} {checkout}`"
        ) from None
    return checkout
