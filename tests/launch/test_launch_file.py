"""launch.yaml and the variables that beat it."""

import os
import re
from functools import partial
from unittest import mock

import pytest

from avlm.config import environment
from avlm.config.environment import SETTING_VARIABLES
from avlm.config.launch import FIELDS
from avlm.config.launch_file import find_mistaken_keys, launch_file_of, resolve_launch
from avlm.config.layers import Override
from avlm.config.resolve import resolve_spec
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import collect_warnings
from avlm.errors import RefusedError
from avlm.launch.child import call_in_child
from tests.launch.site import CHECKOUT

LISTS = "PARTITIONS: [big, long]\nFEW_NODES_PARTITIONS: [few]\nSINGLE_NODE_PARTITION: one\n"


@pytest.fixture
def read(tmp_path):
    def read(text="", **variables):
        (tmp_path / "launch.yaml").write_text(f"CACHE_DIR: /cache\n{text}")
        with mock.patch.dict(os.environ, variables, clear=True):
            return resolve_launch(cluster_params=str(tmp_path / "launch.yaml"))

    return read


@pytest.mark.parametrize(
    ("nodes", "expected"), [(1, "one few big long"), (2, "few big long"), (3, "few big long"), (4, "big long")]
)
def test_partitions_follow_the_node_count(read, nodes, expected):
    assert read(LISTS).partitions_for(nodes) == tuple(expected.split())
    assert read(LISTS, partition="a,b").partitions_for(nodes) == ("a", "b")


def test_a_node_count_without_partitions_is_refused_unless_none_is_listed_at_all(read):
    assert read().partitions_for(4) == ()
    with pytest.raises(RefusedError, match="no partition is listed for 4 nodes"):
        read("FEW_NODES_PARTITIONS: [few]").partitions_for(4)


def test_the_race_switch_chooses_the_list_of_accounts(read):
    lists = "SLURM_ACCOUNTS: [a]\nSLURM_ACCOUNTS_RACE: [b, c]\n"
    assert read(lists).accounts == ("a",)
    assert read(lists, SLURM_ACCOUNT_RACE="true").accounts == ("b", "c")
    with pytest.raises(RefusedError, match="SLURM_ACCOUNTS_RACE lists no account"):
        _ = read("SLURM_ACCOUNT_RACE: 1").accounts


@pytest.mark.parametrize(
    ("written", "passed", "seconds", "warning"),
    [
        ("4:00:00", "4:00:00", 14400, 180),
        ("14400", "4:00:00", 14400, 180),
        ("90", "90", 5400, 180),
        ("2:00", "2:00", 120, 30),
        ("1-2", "1-2", 93600, 180),
        ("0", "0", 0, 180),
        ("UNLIMITED", "0", 0, 180),
    ],
)
def test_time_limits(read, written, passed, seconds, warning):
    launch = read(f"SLURM_TIME_LIMIT: {written}")
    assert (launch.slurm_time_limit, launch.time_limit_seconds, launch.warning_seconds) == (passed, seconds, warning)


def test_a_time_limit_from_a_variable_is_minutes_and_only_a_number_in_the_file_may_be_seconds(read):
    assert read("SLURM_TIME_LIMIT: 14400", SLURM_TIME_LIMIT="4320").time_limit_seconds == 3 * 86400
    assert read("SLURM_TIME_LIMIT: ${LIMIT}", LIMIT="4320").slurm_time_limit == "4320"
    with collect_warnings() as warnings:
        assert read("SLURM_TIME_LIMIT: 4320").time_limit_seconds == 4320
    assert "so '1:12:00'. For minutes, write '72:00:00'" in warnings[0].message


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("GPU_PER_NODE", "did you mean GPUS_PER_NODE?"),
        ("SLURM_ACCOUNT", "did you mean SLURM_ACCOUNTS?"),
        ("ADAPTER_PTH", "did you mean ADAPTER_PATH?"),
        ("LORA_PATH", "did you mean ADAPTER_PATH?"),
        ("adapter_path", "did you mean ADAPTER_PATH?"),
        ("nodes", "did you mean num_nodes?"),
        ("video_fps", "the setting video_fps goes in the run's config"),
    ],
)
def test_a_key_that_was_meant_for_avlm_is_a_mistake(read, tmp_path, key, advice):
    assert read(f"{key}: 4").mistaken_keys == (f"{tmp_path}/launch.yaml: {key} is not a known key; {advice}",)


def test_other_programs_variables_and_the_files_own_names_are_no_mistake(read):
    names = ["UV_CACHE_DIR", "CCACHE_DIR", "SLURM_MEM_BIND", "MODULEPATH", "https_proxy", "ADAPTER_PATH", "cache"]
    launch = read("".join(f"{name}: /x\n" for name in names) + "LOGS_DIR: ${cache}/logs")
    assert (launch.mistaken_keys, list(launch.exported)) == ((), names)


@pytest.mark.parametrize(
    "text", ["OVERLAY_PACKAGES: a@https://s3cr3t@host/a.whl", "CONTAINER_IMAGE: docker://me:s3cr3t@host/a"]
)
def test_a_login_that_would_reach_a_command_line_is_refused_without_being_shown(read, text):
    with pytest.raises(RefusedError, match="holds a login") as refusal:
        read(text)
    assert "s3cr3t" not in str(refusal.value)
    assert read("CONTAINER_IMAGE: docker://ubuntu:22.04@sha256:ab").container_image.endswith("sha256:ab")


def test_the_environment_beats_the_file_unless_it_is_said_to_be_inherited(read):
    text, variables = "num_nodes: 2\nMINE: file\n", {"num_nodes": "3", "MINE": "shell"}
    launch = read(text, **variables)
    assert (launch.num_nodes, launch.sources["num_nodes"], launch.exported) == (3, "$num_nodes", {"MINE": "shell"})
    launch = read(text, **variables, AVLM_INFERENCE_EXPLICIT_ENV_KEYS="MINE")
    assert (launch.num_nodes, launch.exported) == (2, {"MINE": "shell"})


def test_other_keys_are_exported_and_never_evaluated(read):
    text = "A: [x, y]\nB: true\nC:\n_D: hidden\nE: ${CACHE_DIR}/$(id) $HOME\nPATH: /mine:${PATH}\n"
    exported = {"A": "x y", "B": "1", "E": "/cache/$(id) $HOME", "PATH": "/mine:/bin"}
    assert read(text, PATH="/bin", HOME="/home").exported == exported


def test_mounts_from_the_environment_may_hold_spaces(read):
    assert list(map(str, read(CONTAINER_MOUNT_HOST="/a b /c,/d").container_mount_host)) == ["/a b", "/c", "/d"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("NUM_NODES: 4", "did you mean num_nodes"),
        ("num_nodes: 0", r"num_nodes is '0' \(from .*launch.yaml\)"),
        ("SLURM_TIME_LIMIT: 4h", "should be minutes"),
        ("LOGS_DIR: ${NOWHERE}/logs", r"refers to \$\{NOWHERE\}, which is not set"),
        ("MINE: {a: b}", "should be a value or a list"),
        ("num_nodes:\N{NO-BREAK SPACE}2\nGPUS_PER_NODE: 8", "has no-break spaces"),
        ("my key: 1", "can't be the name of an environment variable"),
    ],
)
def test_bad_files_are_refused(read, text, message):
    with pytest.raises(RefusedError, match=message):
        read(text)


def test_a_mistyped_cluster_params_is_refused(tmp_path):
    with pytest.raises(RefusedError, match=r"can't read .*nowhere\.yaml"):
        resolve_launch(cluster_params=str(tmp_path / "nowhere.yaml"))


@pytest.mark.parametrize("backend", ["automodel", "megatron-bridge"])
def test_a_copied_template_works_once_its_placeholders_are_filled(backend, tmp_path):
    template = CHECKOUT / "avlm/inference" / backend / "slurm/launch.yaml"
    assert read_yaml_mapping(template).keys() <= FIELDS.keys()
    copy = tmp_path / "avlm/inference" / backend / "slurm/launch_local.yaml"
    copy.parent.mkdir(parents=True)
    copy.write_text(template.read_text())
    with mock.patch.dict(os.environ, {"AVLM_BASE_REPO_ROOT": str(tmp_path)}, clear=True):
        with pytest.raises(RefusedError, match=r"CACHE_DIR .* is still the template's placeholder"):
            resolve_launch(backend)
        copy.write_text(template.read_text().replace("/path/to/", "/mine/"))
        launch = resolve_launch(backend)
    assert (launch.num_nodes, launch.gpus_per_node, launch.accounts, launch.partitions_for(2)) == (2, 8, (), ())


def test_the_docs_list_every_key():
    documented = set(re.findall(r"`(\w+)", (CHECKOUT / "docs/environment.md").read_text()))
    assert not {*FIELDS, *SETTING_VARIABLES} - documented


def test_the_files_own_variables_reach_avlm_without_changing_the_environment(tmp_path):
    (file := tmp_path / "launch.yaml").write_text("CACHE_DIR: /cache\nMODEL_PATH: /from/the/file")
    before, launch = dict(os.environ), resolve_launch(cluster_params=str(file))
    with environment.extended(launch.exported):
        assert resolve_spec(None, [Override("data_path", "/d", "test")]).weights.model_path == "/from/the/file"
        assert dict(os.environ) == before
        assert call_in_child(partial(os.getenv, "MODEL_PATH"), {}) == "/from/the/file"
    assert dict(environment.variables) == dict(os.environ) == before


@pytest.mark.parametrize(
    ("flag", "variables", "folder"),
    [
        (None, {}, "automodel"),
        (None, {"AVLM_INFERENCE_BACKEND": "megatron_bridge"}, "megatron-bridge"),
        (None, {"INFERENCE_BACKEND": "megatron_bridge", "AVLM_INFERENCE_BACKEND": "automodel"}, "megatron-bridge"),
        ("automodel", {"INFERENCE_BACKEND": "megatron_bridge"}, "automodel"),
    ],
)
def test_the_backend_chooses_the_launch_file(tmp_path, flag, variables, folder):
    file = tmp_path / "avlm/inference" / folder / "slurm/launch_local.yaml"
    file.parent.mkdir(parents=True)
    file.write_text("CACHE_DIR: /cache")
    with environment.replaced({"AVLM_BASE_REPO_ROOT": str(tmp_path), **variables}):
        assert launch_file_of(flag) == resolve_launch(flag).file == file
        assert launch_file_of(flag, "named.yaml") == tmp_path / "named.yaml"


def test_another_kind_of_file_may_know_more_keys_and_be_sure_of_settings():
    keys = ["STAGES", "STAGE", "VIDEO_FPS"]
    assert find_mistaken_keys(keys, "suite") == []
    assert find_mistaken_keys(keys, "suite", also_known=["STAGES"], are_settings_certain=True) == [
        "suite: STAGE is not a known key; did you mean STAGES?",
        "suite: VIDEO_FPS is not a known key; the setting video_fps goes in the run's config",
    ]
