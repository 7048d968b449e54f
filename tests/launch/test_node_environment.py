"""What a job, a shell, or a run with a launch file is given."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from avlm.config import environment
from avlm.config.launch_file import resolve_launch
from avlm.config.layers import Override
from avlm.config.parallelism import wants_split
from avlm.config.resolve import resolve_spec
from avlm.launch.from_file import choose_ranks
from avlm.launch.slurm import library_folders
from avlm.launch.slurm.environment import NodeEnvironment, job_variables, run_variables
from avlm.launch.slurm.job_folder import JobFolder
from avlm.launch.slurm.share import megabytes_in, share_for
from avlm.launch.slurm.shell import Shell
from tests.launch.site import CHECKOUT, Site
from tests.support.inputs import make_spec

SCRATCH = Path("/tmp/scratch")
TEMPLATES = sorted(path for path in CHECKOUT.glob("avlm/inference/*/configs/default_*") if "_local" not in path.name)


@pytest.fixture(autouse=True)
def no_slurm(tmp_path):
    (tmp_path / "work").mkdir()
    with environment.replaced({"PATH": str(tmp_path), "AVLM_BASE_REPO_ROOT": str(tmp_path / "work")}):
        yield


@pytest.fixture
def read(tmp_path):
    def read(name="launch", **keys):
        (file := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"CACHE_DIR": str(tmp_path / name)} | keys))
        return resolve_launch(cluster_params=str(file))

    return read


def in_container(read, **keys):
    return read(**{"CONTAINER_IMAGE": "nemo:1", "CONTAINER_OVERLAY": 0} | keys)


@pytest.mark.parametrize(
    ("gpus", "partitions", "expected"),
    [(1, [], (14, 90000)), (8, [], (115, 900000)), (2, ["mixed"], (9, 45000)), (2, ["cpu"], (8, 65536))],
)
def test_a_share_fits_every_node_that_has_the_gpus(tmp_path, gpus, partitions, expected):
    (sinfo := tmp_path / "sinfo").write_text(
        "#!/bin/sh\necho 'big*|128|1000000|gpu:8(S:0,1)\nbig*|64|400000|gpu:h100:4,shard:h100:64\n"
        "mixed|20|100000|gpu:a100:2(S:0),gpu:v100:2(S:1)\ncpu|4|8000|(null)'"
    )
    sinfo.chmod(0o755)
    assert share_for(gpus, partitions) == expected


def test_slurms_units_of_memory():
    assert list(map(megabytes_in, ["0", "500", "2048k", "200G", "1TB"])) == [0, 500, 2, 200 << 10, 1 << 20]


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.name)
def test_a_template_runs_on_one_gpu(template):
    assert wants_split(resolve_spec(template).execution) is None


def test_a_container_sees_the_libraries_folders_and_what_they_link_to(read, tmp_path, monkeypatch):
    monkeypatch.setattr(library_folders, "_ON_EACH_NODE", [tmp_path / "local"])
    folders = {name: tmp_path / name for name in ("hub", "model", "home", "moved", "bridge", "local")}
    for folder in folders.values():
        folder.mkdir()
    (folders["hub"] / "models--nvidia--omni").symlink_to(folders["model"])
    (folders["home"] / "hub").symlink_to(folders["moved"])
    named = {
        "HF_HUB_CACHE": "hub", "HF_HOME": "home", "MEGATRON_BRIDGE_ROOT": "bridge", "HF_MODULES_CACHE": "new",
        "TRITON_CACHE_DIR": "local", "TORCH_HOME": "local", "CUDA_CACHE_PATH": "on/the/node",
    }  # fmt: skip
    with environment.extended({name: str(tmp_path / folder) for name, folder in named.items()}):
        nodes = [NodeEnvironment(in_container(read), [], job) for job in (None, JobFolder(tmp_path / "work/job"))]
    for_shell, for_job = ({mount.name for mount in node.container.mounts if mount.parent == tmp_path} for node in nodes)
    assert for_shell == {"hub", "model", "home", "moved", "bridge", "launch", "work"}
    assert (for_job - for_shell, nodes[1].caches) == ({"new"}, [tmp_path / "new"])
    assert nodes[0].variables["HF_HUB_CACHE"] == str(folders["hub"])


def test_another_image_or_mount_makes_another_pyxis_container(read, tmp_path):
    def name(**keys):
        (option,) = (word for word in Shell(in_container(read, **keys)).command() if "--container-name=" in word)
        return option

    (image := tmp_path / "nemo.sqsh").write_text("old")
    old = name(CONTAINER_IMAGE=str(image))
    assert name(CONTAINER_IMAGE=str(image)) == old
    image.write_text("rebuilt")
    others = [name(CONTAINER_IMAGE=str(image)), name(), name(CONTAINER_IMAGE="nemo:2")]
    assert len({old, *others, name(CONTAINER_MOUNT_HOST="/usr")}) == 5


def test_an_unlisted_compile_cache_loses_to_the_nodes_own(read):
    inherited = dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "HF_HOME"], "/train")

    def given(**keys):
        variables = job_variables(read(**keys), SCRATCH, is_batch=True)
        return [variables[name] for name in inherited]

    with environment.extended(inherited):
        assert given() == ["/train"] * 4
        with environment.extended({"AVLM_INFERENCE_EXPLICIT_ENV_KEYS": "CUDA_CACHE_PATH"}):
            assert given() == [f"{SCRATCH}/triton", f"{SCRATCH}/inductor", "/train", "/train"]
            assert given(TRITON_CACHE_DIR="/file", HF_HOME="/file")[::3] == ["/file", "/file"]


def inside_shell(launch, tmp_path):
    with environment.extended(launch.exported):
        Shell(launch)._node.write(file := tmp_path / "plan.json")
    return environment.extended(json.loads(file.read_text())["variables"])


def test_a_later_file_beats_what_the_shell_exported_but_not_what_was_typed(read, tmp_path):
    names = ["EXPORTED", "TYPED_BEFORE", "TYPED_INSIDE"]
    with environment.extended({"TYPED_BEFORE": "typed"}):
        first = read("first", **dict.fromkeys([*names, "KEPT"], "first"), NPROC_PER_NODE=8)
        with inside_shell(first, tmp_path), environment.extended({"TYPED_INSIDE": "typed"}):
            second = read("second", **dict.fromkeys(names, "second"), GPUS_PER_NODE=2, HF_HUB_OFFLINE=0)
            for_a_job, for_a_run = job_variables(second, SCRATCH, is_batch=True), run_variables(second)
            assert environment.variables["KEPT"] == "first"
    assert [second.exported[name] for name in names] == ["second", "typed", "typed"]
    assert (second.cache_dir, second.nproc_per_node) == (tmp_path / "second", None)
    for given in (for_a_job, for_a_run):
        assert (given["HF_HOME"], given["LOCAL_FILES_ONLY"]) == (f"{tmp_path}/second/huggingface", "0")
    assert "TRITON_CACHE_DIR" not in for_a_run


@pytest.mark.parametrize(
    ("keys", "variables", "source", "expected"),
    [
        ({"GPUS_PER_NODE": 2}, {}, None, 2),
        ({"GPUS_PER_NODE": 8, "NPROC_PER_NODE": 3}, {}, None, 3),
        ({"GPUS_PER_NODE": 8}, {}, None, 4),
        ({"NPROC_PER_NODE": 8}, {"GPUS_PER_NODE": "2"}, None, 2),
        ({"GPUS_PER_NODE": 0}, {}, None, None),
        ({"GPUS_PER_NODE": 2}, {}, "config.yaml", None),
        ({"GPUS_PER_NODE": 2}, {"NPROC_PER_NODE": "3"}, "config.yaml", 3),
        ({"GPUS_PER_NODE": 2}, {"NPROC_PER_NODE": "3"}, "--ranks", None),
    ],
)
def test_the_ranks_that_a_launch_file_gives_on_four_gpus(read, monkeypatch, keys, variables, source, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    settings = [Override(key, "/x", "test") for key in ("model_path", "data_path")]
    spec = resolve_spec(None, settings + ([Override("ranks", 1, source)] if source else []))
    with environment.extended(variables):
        chosen = choose_ranks(spec, read(**keys))
    assert (chosen and chosen[0]) == expected


def test_a_files_gpus_are_no_number_of_ranks_for_one_device(read):
    spec = make_spec(device="cuda:0")
    assert choose_ranks(spec, read(GPUS_PER_NODE=8)) is None
    assert choose_ranks(spec, read(GPUS_PER_NODE=8, NPROC_PER_NODE=2))[0] == 2


def test_run_reads_a_launch_file_only_by_its_flag(tmp_path):
    site = Site(tmp_path)
    assert "data_path is not set" in site.avlm("run", expect=2).stderr
    site.launch["GPU_PER_NODE"] = 1
    assert "did you mean GPUS_PER_NODE?" in site.avlm("run", "--cluster-params", site.launch_file, expect=2).stderr
