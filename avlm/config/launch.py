"""Where and how a job runs on Slurm. Each field is a key of launch.yaml and an environment variable of that name."""

import platform
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, field_validator

from avlm.config.resolve import locate
from avlm.console import RunWarning
from avlm.errors import RefusedError

Backend = Literal["automodel", "megatron_bridge"]
DEFAULT_WARNING_SECONDS = 180
_LOWER_CASE_KEYS = ("num_nodes", "partition", "use_exclusive")
_TIME_LIMIT = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")


def _split(pattern: str) -> BeforeValidator:
    return BeforeValidator(lambda value: re.findall(pattern, value) if isinstance(value, str) else value)


Names = Annotated[tuple[str, ...], _split(r"[^\s,]+")]
Folder = Annotated[Path, AfterValidator(locate)]


def key_of(field: str) -> str:
    return field if field in _LOWER_CASE_KEYS else field.upper()


class Launch(BaseModel):
    """The keys of a launch file, typed, each with its source."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # The allocation
    num_nodes: PositiveInt = 1
    gpus_per_node: int = Field(8, ge=0)
    nproc_per_node: PositiveInt | None = None
    cpus_per_node: PositiveInt | None = None
    slurm_time_limit: str = "4:00:00"
    slurm_mem: Annotated[str, Field(pattern=r"^\d+[KMGTkmgt]?[Bb]?$")] = "0"
    use_exclusive: bool = True
    job_name: str | None = None

    # The queue
    partition: Names = ()
    partitions: Names = ()
    few_nodes_partitions: Names = ()
    single_node_partition: Names = ()
    slurm_accounts: Names = ()
    slurm_account_race: bool = False
    slurm_accounts_race: Names = ()
    race_poll_interval: float = Field(5, gt=0)
    max_requeues: int = Field(10, ge=0)
    requeue_warning_seconds: Annotated[int, Field(gt=0, le=65535)] | None = None

    # Folders
    cache_dir: Folder
    logs_dir: Folder | None = None
    workdir: Folder | None = None

    # The nodes
    job_python: str | None = None
    master_addr: str | None = None
    master_port: int = Field(0, ge=0, le=65535)
    container_image: str | None = None
    container_runtime: Literal["auto", "pyxis", "apptainer", "none"] = "auto"
    container_mount_host: tuple[Folder, ...] = ()
    container_overlay: bool = True
    container_python_version: Annotated[str, Field(pattern=r"^3\.\d+$")] = "3.12"
    container_arch: str = platform.machine()
    overlay_packages: Annotated[tuple[str, ...], _split(r"\S+")] = ()

    dry_run: bool = False

    # Not keys
    backend: Backend = "automodel"
    file: Path | None = None
    exported: dict[str, str] = {}  # the file's other keys
    typed: tuple[str, ...] = ()  # those of them for which the user's own variable won
    mistaken_keys: tuple[str, ...] = ()  # to be refused, once it is known that no run of format 1 is going on
    sources: dict[str, str] = {}
    warnings: list[RunWarning] = []  # given while the keys were read

    @field_validator("container_mount_host", mode="before")
    @classmethod
    def _one_folder_or_several(cls, value: Any) -> Any:
        """A folder's own name may hold a space, so text is split only before a slash."""
        return re.split(r"[\s,]+(?=/)", value) if isinstance(value, str) else value

    @field_validator("slurm_time_limit")
    @classmethod
    def _in_slurms_form(cls, limit: str) -> str:
        if limit.upper() in ("UNLIMITED", "INFINITE"):
            return "0"
        if not _TIME_LIMIT.fullmatch(limit):
            raise ValueError("should be minutes, H:MM:SS or D-H:MM:SS")
        return limit

    @property
    def time_limit_seconds(self) -> int:
        """0 stands for no limit."""
        days, _, clock = self.slurm_time_limit.rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))

    @property
    def warning_seconds(self) -> int:
        """How long before its time limit a job stops. A short job must not be warned as soon as it starts."""
        limit = self.time_limit_seconds
        if limit and (self.requeue_warning_seconds or 0) >= limit:
            raise RefusedError(f"{self.cite('requeue_warning_seconds')} leaves none of {self.cite('slurm_time_limit')}")
        return self.requeue_warning_seconds or min(DEFAULT_WARNING_SECONDS, limit // 4 or DEFAULT_WARNING_SECONDS)

    @property
    def accounts(self) -> tuple[str, ...]:
        """More than one race each other. With none, Slurm takes the user's default."""
        if self.slurm_account_race and not self.slurm_accounts_race:
            raise RefusedError(f"{self.cite('slurm_account_race')}, but SLURM_ACCOUNTS_RACE lists no account")
        return _unique(self.slurm_accounts_race if self.slurm_account_race else self.slurm_accounts)

    def partitions_for(self, nodes: int) -> tuple[str, ...]:
        """With no partition named anywhere, Slurm takes the cluster's default."""
        few = self.few_nodes_partitions if nodes <= 3 else ()
        single = self.single_node_partition if nodes == 1 else ()
        chosen = self.partition or (*single, *few, *self.partitions)
        if not chosen and (self.single_node_partition or self.few_nodes_partitions):
            raise RefusedError(f"no partition is listed for {nodes} nodes; set PARTITIONS or partition")
        return _unique(chosen)

    def is_set(self, field: str) -> bool:
        return field in self.sources

    def cite(self, field: str) -> str:
        """A key as messages name it."""
        value = getattr(self, field)
        shown = " ".join(map(str, value)) if isinstance(value, tuple) else value
        return f"{key_of(field)} {shown} (from {self.sources.get(field, 'default')})"


_NOT_KEYS = ("backend", "file", "exported", "typed", "mistaken_keys", "sources", "warnings")
FIELDS = {key_of(name): name for name in Launch.model_fields if name not in _NOT_KEYS}


def _unique(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
