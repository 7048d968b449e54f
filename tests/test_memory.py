"""What is sized by memory keeps to the job's limit."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from avlm.config import environment, memory
from avlm.driver.blocks import held_bytes_budget
from avlm.engine.devices import free_bytes
from avlm.media import pool

GIB = 1 << 30
NO_LIMIT_IN_V1 = 9223372036854771712


@pytest.fixture(autouse=True)
def large_host(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1024 * GIB, available=900 * GIB))
    monkeypatch.setattr(pool, "usable_cores", lambda: 64)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    with environment.replaced({}):
        yield


def write_group(folder, version, limit):
    """It uses 10 GiB, of which 6 are page cache."""
    files = {
        1: {"limit_in_bytes": limit or NO_LIMIT_IN_V1, "usage_in_bytes": 10 * GIB},
        2: {"max": limit or "max", "current": 10 * GIB},
    }[version]
    prefix = "total_" if version == 1 else ""
    files["stat"] = f"{prefix}active_file {2 * GIB}\n{prefix}inactive_file {4 * GIB}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / f"memory.{name}").write_text(f"{value}\n")


@pytest.mark.parametrize("limited", ["job", ""], ids=["above the task", "a container's root"])
@pytest.mark.parametrize(("version", "controller"), [(1, "memory"), (2, "")])
def test_workers_features_and_cpu_engines_keep_to_the_cgroup(tmp_path, version, controller, limited):
    memory.OWN_CGROUPS.write_text(f"3:cpu,cpuacct:/other\n0:{controller}:/job/step/task\n")
    write_group(tmp_path / controller / "job/step/task", version, None)
    assert (memory.total_bytes(), pool.default_worker_count(on_gpu=True)) == (1024 * GIB, pool.MAX_WORKERS)
    write_group(tmp_path / controller / limited, version, 16 * GIB)
    assert pool.default_worker_count(on_gpu=True) == 5
    assert held_bytes_budget(1) == 2 * GIB
    assert free_bytes(torch.device("cpu")) == 12 * GIB


@pytest.mark.parametrize(
    ("variables", "gibibytes"),
    [
        ({"SLURM_MEM_PER_NODE": "65536"}, 64),
        ({"SLURM_MEM_PER_CPU": "4096", "SLURM_CPUS_ON_NODE": "8"}, 32),
        ({"SLURM_MEM_PER_GPU": "24576", "SLURM_GPUS_ON_NODE": "2"}, 48),
        ({"SLURM_MEM_PER_NODE": "0"}, 1024),
    ],
)
def test_without_a_cgroup_slurm_tells_the_limit(variables, gibibytes):
    with environment.extended(variables):
        assert memory.total_bytes() == gibibytes * GIB
        assert 0 < memory.available_bytes() < gibibytes * GIB


@pytest.mark.parametrize(("is_integrated", "gibibytes"), [(1, 900), (0, 3)])
def test_a_gpu_that_shares_the_hosts_memory_may_have_the_page_cache(monkeypatch, is_integrated, gibibytes):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=is_integrated))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (3 * GIB, 1024 * GIB))
    assert free_bytes(torch.device("cuda")) == gibibytes * GIB
