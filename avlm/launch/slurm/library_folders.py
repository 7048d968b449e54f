"""The folders that variables point a job's libraries to, which a container must see."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from avlm.config.environment import BRIDGE_ROOT

_HUB_CACHES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
_HOLD_INPUTS = ("HF_HOME", *_HUB_CACHES, BRIDGE_ROOT)
_FILLED_BY_THE_JOB = (
    "XDG_CACHE_HOME", "TORCH_HOME", "HF_MODULES_CACHE", "HF_XET_CACHE", "HF_ASSETS_CACHE", "TRITON_HOME",
    "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH",
)  # fmt: skip
FOLDER_VARIABLES = (*_HOLD_INPUTS, *_FILLED_BY_THE_JOB)
_ON_EACH_NODE = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def input_folders(values: Mapping[str, str], workdir: Path) -> list[Path]:
    """Those that exist. Any other may be the image's own."""
    named = _named(_HOLD_INPUTS, values, workdir)
    hubs = [named["HF_HOME"] / "hub", *(named[name] for name in _HUB_CACHES if name in named)]
    # Any of these may be a link to another disk.
    inside = [*hubs, named["HF_HOME"] / "modules", *(model for hub in hubs for model in _models_in(hub))]
    return list(filter(os.path.isdir, [*named.values(), *inside]))


def cache_folders(values: Mapping[str, str], workdir: Path, can_make: bool) -> list[Path]:
    """A container doesn't start if its node lacks a folder that it mounts. Only a batch job can make them first."""
    named = _named(_FILLED_BY_THE_JOB, values, workdir).values()
    caches = [cache for cache in named if not any(map(cache.is_relative_to, _ON_EACH_NODE))]
    return [cache for cache in caches if os.path.isdir(cache) or (can_make and _can_be_made(cache))]  # noqa: PTH112


def _named(names: Iterable[str], values: Mapping[str, str], workdir: Path) -> dict[str, Path]:
    return {name: workdir / os.path.expanduser(values[name]) for name in names if values.get(name)}  # noqa: PTH111


def _models_in(hub: Path) -> list[Path]:
    return list(hub.glob("models--*")) if os.access(hub, os.R_OK | os.X_OK) else []


def _can_be_made(cache: Path) -> bool:
    return not os.path.lexists(cache) and os.access(cache.parent, os.W_OK)
