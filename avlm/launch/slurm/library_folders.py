"""The folders that variables point a job's libraries to, which a container must see."""

import os
from collections.abc import Mapping
from pathlib import Path

from avlm.config.environment import BRIDGE_ROOT

_HUB_CACHES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
_HOLD_INPUTS = ("HF_HOME", *_HUB_CACHES, "XDG_CACHE_HOME", "TORCH_HOME", BRIDGE_ROOT)
_FILLED_BY_THE_JOB = (
    "HF_MODULES_CACHE", "HF_XET_CACHE", "HF_ASSETS_CACHE", "TRITON_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH",
)  # fmt: skip
FOLDER_VARIABLES = (*_HOLD_INPUTS, *_FILLED_BY_THE_JOB)
_ON_EACH_NODE = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def library_folders(values: Mapping[str, str], workdir: Path) -> list[Path]:
    """Those that exist, and caches that can be made. Any other may be the image's, or lie on the node's own disk."""
    named = {name: workdir / os.path.expanduser(values[name]) for name in FOLDER_VARIABLES if values.get(name)}  # noqa: PTH111
    inputs = [named[name] for name in _HOLD_INPUTS if name in named]
    hubs = [named["HF_HOME"] / "hub", *(named[name] for name in _HUB_CACHES if name in named)]
    # Any of these may be a link to another disk.
    inputs += [*hubs, named["HF_HOME"] / "modules", *(model for hub in hubs for model in _models_in(hub))]
    caches = [named[name] for name in _FILLED_BY_THE_JOB if name in named]
    return [*filter(os.path.isdir, inputs), *filter(_can_be_shared, caches)]


def _models_in(hub: Path) -> list[Path]:
    return list(hub.glob("models--*")) if os.access(hub, os.R_OK | os.X_OK) else []


def _can_be_shared(cache: Path) -> bool:
    """A container doesn't start if its node lacks a folder that it mounts."""
    if any(map(cache.is_relative_to, _ON_EACH_NODE)):
        return False
    return os.path.isdir(cache) or (not os.path.lexists(cache) and os.access(cache.parent, os.W_OK))  # noqa: PTH112
