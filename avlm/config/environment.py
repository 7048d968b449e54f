"""The environment variables that stand for settings."""

import fnmatch
import os
from pathlib import Path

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


def setting_variables() -> dict[str, str]:
    """The variables that count, by name. A setting's key is the name in lower case."""
    values = {name: os.environ[name] for name in SETTING_VARIABLES if os.environ.get(name, "").strip()}
    listed = os.environ.get("AVLM_INFERENCE_EXPLICIT_ENV_KEYS")
    if listed is not None:
        for name in _LISTABLE:
            if name in values and name not in listed.split():
                warn(f"{name} is set but not used, because AVLM_INFERENCE_EXPLICIT_ENV_KEYS doesn't list it")
                del values[name]
    return values


def config_file() -> str | None:
    return os.environ.get("INFERENCE_CONFIG") or None


def base_folder() -> Path:
    """Where relative paths start."""
    return Path(os.environ.get("AVLM_BASE_REPO_ROOT") or Path.cwd()).absolute()


def local_files_only() -> bool:
    return is_on("LOCAL_FILES_ONLY")


def is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "on")


def folder_in(name: str) -> Path | None:
    value = os.environ.get(name)
    return base_folder() / os.path.expanduser(value) if value else None  # noqa: PTH111 (it leaves an unknown ~user)


def mention_bootstrap_variables() -> None:
    names = {name for pattern in _BOOTSTRAP_VARIABLES for name in fnmatch.filter(os.environ, pattern)}
    if unused := sorted(names - {BRIDGE_ROOT, BRIDGE_BOOTSTRAP}):
        say(f"note: avlm installs no training stack, so it has no use for {', '.join(unused)}")


def mention_bridge_variables() -> None:
    if names := [name for name in (BRIDGE_ROOT, BRIDGE_BOOTSTRAP) if os.environ.get(name)]:
        say(f"note: only engine megatron uses {' and '.join(names)}")
