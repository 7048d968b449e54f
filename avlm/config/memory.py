"""The host memory that this job may use. psutil knows only the machine's, of which a job may have a small part."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from avlm.config.environment import RankEnvironment, variables

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of the limit and the usage, and the prefix of those statistics that include the groups below.
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = ("memory.max", "memory.current", "")


class _Allowance(NamedTuple):
    """A limit in bytes, and how much of it can't be reclaimed."""

    limit: int
    used: int


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(allowance.limit for allowance in _allowances())])


def available_bytes() -> int:
    """The page cache counts as available, since Linux gives it up on demand."""
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _allowances())]))


def _allowances() -> list[_Allowance]:
    host = psutil.virtual_memory().total
    if enforced := [allowance for allowance in _of_cgroups() if allowance.limit < host]:
        return enforced
    if megabytes := _megabytes_from_slurm():  # the node's other ranks hold about as much as this one
        return [_Allowance(megabytes << 20, psutil.Process().memory_info().rss * RankEnvironment.read().local_ranks)]
    return []


def _of_cgroups() -> Iterator[_Allowance]:
    """Slurm limits a group above the task's own, and a container may see its own group as the root."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group, files = Path(path.lstrip("/")), _VERSION_1 if controllers else _VERSION_2
        for level in (group, *group.parents):
            if allowance := _read_group(CGROUP_ROOT / controllers / level, *files):
                yield allowance


def _read_group(folder: Path, limit_file: str, usage_file: str, prefix: str) -> _Allowance | None:
    try:
        limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
        statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):  # not visible from here, or its limit is "max"
        return None
    page_cache = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return _Allowance(limit, usage - page_cache)


def _megabytes_from_slurm() -> int:
    """0 if Slurm gave all of the node's, or didn't say."""
    by_gpus = _number("SLURM_MEM_PER_GPU") * _number("SLURM_GPUS_ON_NODE")
    by_cpus = _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    return _number("SLURM_MEM_PER_NODE") or by_gpus or by_cpus


def _number(name: str) -> int:
    return int(text) if (text := variables.get(name, "")).isdecimal() else 0
