"""The only module that reads the process's environment. What a launch file exports lies over it, and not in it."""

import fnmatch
import os
import platform
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from avlm.console import say, warn

# If AVLM_INFERENCE_EXPLICIT_ENV_KEYS is set, only those of these that it names count.
_LISTABLE = (
    "INFERENCE_NAME", "BASE_OUTPUT_DIR", "DATA_PATH", "MODEL_PATH", "ADAPTER_PATH", "RESUME", "IS_FSDP",
    "FSDP_SHARDING_STRATEGY",
)  # fmt: skip
SETTING_VARIABLES = (*_LISTABLE, "MAX_INFERENCE_SAMPLES", "MAX_INFERENCE_SAMPLES_SEED")
_BOOTSTRAP_VARIABLES = (
    "AUTOMODEL_*", "MEGATRON_BRIDGE_*", "MB_BRIDGE_*", "SKIP_UV_SYNC", "SKIP_VLM_INFERENCE_DEPS", "AVLM_RUN_COMMIT",
    "AVLM_USE_WORKTREE_MB_BRIDGE_OVERLAY",
)  # fmt: skip
BRIDGE_ROOT, BRIDGE_BOOTSTRAP = "MEGATRON_BRIDGE_ROOT", "MEGATRON_BRIDGE_GIT_BOOTSTRAP"
_ALLOCATION_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
# Without these, mamba-ssm 2.3's scan and Transformer Engine's products round float32 inputs to 10 bits.
_WHOLE_FLOAT32 = {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}

_layers = ChainMap(os.environ)
variables: Mapping[str, str] = _layers  # also what a child process is to be given
LAUNCH_ID = "AVLM_LAUNCH_ID"
STOP_FILE = "AVLM_STOP_FILE"
STORE = "AVLM_STORE"
_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class RankEnvironment:
    """A rank's place among the others. The defaults are those of a lone process."""

    under_torchrun: bool = False
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    restarts: int = 0
    launch_id: str | None = None  # attempts with the same id resume each other unasked
    stop_file: Path | None = None  # the run stops when this appears
    store: str | None = None  # the launcher's, as address:port. A user's own torchrun has one of its own

    @classmethod
    def read(cls) -> Self:
        # Some cluster images export RANK and WORLD_SIZE to every process, but only torchrun sets all of these.
        if not variables.keys() >= {*_NUMBERS, "MASTER_PORT"}:
            return cls()
        rank, ranks, local_rank, local_ranks = (int(variables[name]) for name in _NUMBERS)
        restarts = int(variables.get("TORCHELASTIC_RESTART_COUNT", 0))
        stop_file = Path(variables[STOP_FILE]) if STOP_FILE in variables else None
        launch_id, store = variables.get(LAUNCH_ID), variables.get(STORE)
        return cls(True, rank, ranks, local_rank, local_ranks, restarts, launch_id, stop_file, store)


@contextmanager
def extended(more: Mapping[str, str]) -> Iterator[None]:
    _layers.maps.insert(0, dict(more))
    try:
        yield
    finally:
        del _layers.maps[0]


@contextmanager
def replaced(others: Mapping[str, str]) -> Iterator[None]:
    before, _layers.maps = _layers.maps, [dict(others)]
    try:
        yield
    finally:
        _layers.maps = before


def missing_variables(engine: str, dtype: str) -> dict[str, str]:
    """Those that the engine's libraries must find when their process starts, and that the user has not set."""
    wanted = _WHOLE_FLOAT32 if (engine, dtype) == ("megatron", "float32") else {}
    return {name: value for name, value in wanted.items() if name not in variables}


def own_runtime() -> dict[str, str]:
    """This process's values for what a launch file exports to the job's Python and loader. Empty stands for unset."""
    return {name: os.environ.get(name, "") for name in variables if name.startswith(("PYTHON", "LD_"))}


def explicit_names() -> list[str] | None:
    """The variables that beat a file, if they are listed."""
    listed = variables.get("AVLM_INFERENCE_EXPLICIT_ENV_KEYS")
    return None if listed is None else listed.split()


def slurm_job_id() -> str | None:
    return variables.get("SLURM_JOB_ID")


def node_name() -> str:
    """As Slurm knows it, which a container's host name need not be."""
    return variables.get("SLURMD_NODENAME") or platform.node()


def allocated_gpus() -> str | None:
    """A variable by which a scheduler gave this process GPUs, with its value."""
    names = (name for name in _ALLOCATION_VARIABLES if variables.get(name, "") not in ("", "-1", "NoDevFiles"))
    return next((f"{name}={variables[name]}" for name in names), None)


def setting_variables() -> dict[str, str]:
    """The variables that count, by name. A setting's key is the name in lower case."""
    values = {name: variables[name] for name in SETTING_VARIABLES if variables.get(name, "").strip()}
    if (listed := explicit_names()) is not None:
        for name in _LISTABLE:
            if name in values and name not in listed:
                warn(f"{name} is set but not used, because AVLM_INFERENCE_EXPLICIT_ENV_KEYS doesn't list it")
                del values[name]
    return values


def base_folder() -> Path:
    """Where relative paths start."""
    return Path(variables.get("AVLM_BASE_REPO_ROOT") or Path.cwd()).absolute()


def under_base(path: str | os.PathLike[str]) -> Path:
    return base_folder() / os.path.expanduser(path)  # noqa: PTH111 (unlike pathlib's, it leaves an unknown ~user alone)


def local_files_only() -> bool:
    return is_on("LOCAL_FILES_ONLY")


def is_on(name: str) -> bool:
    return variables.get(name, "").lower() in ("1", "true", "yes", "on")


def folder_in(name: str) -> Path | None:
    value = variables.get(name)
    return under_base(value) if value else None


def mention_bootstrap_variables() -> None:
    names = {name for pattern in _BOOTSTRAP_VARIABLES for name in fnmatch.filter(variables, pattern)}
    if unused := sorted(names - {BRIDGE_ROOT, BRIDGE_BOOTSTRAP}):
        say(f"note: avlm installs no training stack, so it has no use for {', '.join(unused)}")


def mention_bridge_variables() -> None:
    if names := [name for name in (BRIDGE_ROOT, BRIDGE_BOOTSTRAP) if variables.get(name)]:
        say(f"note: only engine megatron uses {' and '.join(names)}")
