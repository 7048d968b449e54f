"""`engine: megatron` up to the import of Bridge. The rest is in tests/megatron, which needs Bridge."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import invalidate_caches

import pytest

from avlm.config.environment import BRIDGE_BOOTSTRAP, BRIDGE_ROOT
from avlm.errors import RefusedError
from avlm.families.omni.bridge import locate
from tests.checkpoints.helpers import copy_without_weights, edit_json, run_loader, save_adapter
from tests.checkpoints.test_megatron import edit_run_config
from tests.checks.conftest import check, job  # noqa: F401
from tests.checks.test_preflight import figure
from tests.support.inputs import make_spec


@pytest.fixture(autouse=True)
def no_megatron(monkeypatch, tmp_path):
    if locate._folder_of("bridge"):
        pytest.skip("needs a Python without Megatron-Bridge")
    for name in (BRIDGE_ROOT, BRIDGE_BOOTSTRAP, "CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(locate, "IN_CONTAINERS", tmp_path / "opt")
    monkeypatch.setattr(locate, "REPOSITORY", str(tmp_path / "upstream"))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "megatron"]:
        del sys.modules[name]


def write_checkout(root, bridge=(0, 8, 0), core=(0, 21, 0), code=""):
    for package, release in (("src/megatron/bridge", bridge), ("3rdparty/Megatron-LM/megatron/core", core)):
        (root / package).mkdir(parents=True)
        (root / package / "__init__.py").write_text(code)
        (root / package / "package_info.py").write_text("MAJOR = {}\nMINOR = {}\nPATCH = {}\n".format(*release))
    (root / "src/megatron/bridge/training").mkdir()
    (root / "src/megatron/bridge/training/model_load_save.py").touch()
    invalidate_caches()
    return root


def git(folder, *commands):
    for command in commands:
        subprocess.run(["git", "-C", folder, *command.split()], check=True, capture_output=True)


def load(tiny, base="megatron/b08_dist_base_tp2ep1etp2", **values):
    return run_loader(tiny / base, **{"engine": "megatron", "hf_model_path": tiny / "config-only"} | values)


def test_without_bridge_the_message_says_how_to_get_it(tiny):
    with pytest.raises(RefusedError, match=r"not installed.*pip install --no-deps megatron-bridge.*BRIDGE_ROOT"):
        load(tiny)


def test_what_bridge_did_not_save_is_refused(tiny, tmp_path):
    with pytest.raises(RefusedError, match=r"what Megatron-Bridge saved, which model_path .* is not"):
        load(tiny, "native")
    with pytest.raises(RefusedError, match=r"what Megatron-Bridge saved, which adapter_path .* is not"):
        load(tiny, adapter_path=save_adapter(tmp_path / "lora", {}))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"video_temporal_patch_size": 1}, "temporal size 1"),
        ("config.json", {"sound_config": None}, "no place for .* sound_model"),
        ("generation_config.json", {"min_new_tokens": 3}, "sets min_new_tokens"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tiny, tmp_path, file, change, message):
    folder = copy_without_weights(tiny / "published", tmp_path / "config")
    edit_json(folder / file, lambda config: config.update(change))
    with pytest.raises(RefusedError, match=message):
        load(tiny, hf_model_path=folder)


def test_reproducible_answers_are_not_promised(tiny):
    with pytest.raises(RefusedError, match=r"reproducible.*changes from run to run"):
        load(tiny, reproducible=True)


def test_a_cpu_is_refused(tiny, tmp_path):
    write_checkout(tmp_path / "opt")
    with pytest.raises(RefusedError, match="needs a GPU, and this rank runs on cpu"):
        load(tiny)


@pytest.mark.parametrize(
    ("peft", "model", "message"),
    [
        ({"_target_": "acme.IA3"}, {}, "is a acme.IA3"),
        ({"experts_shared_outer_loras": True}, {}, "experts_shared_outer_loras can't be loaded"),
        ({"dim": None}, {}, "positive number for peft.dim"),
        ({"_target_": "megatron.bridge.peft.dora.DoRA"}, {}, "is DoRA.* trained with 2, and this run has 1"),
        ({}, {"expert_tensor_parallel_size": None}, "adapts the routed experts.* trained with 2"),
        ({}, {"moe_router_topk": 1}, "describe different models"),
    ],
)
def test_an_adapter_that_would_not_run_as_trained_is_refused(tiny, tmp_path, peft, model, message):
    adapter = shutil.copytree(tiny / "megatron/b08_dist_loraall_tp2ep2etp1/iter_0000000", tmp_path / "adapter")
    edit_run_config(edit_run_config(adapter, "peft", **peft), "model", **model)
    with pytest.raises(RefusedError, match=message):
        load(tiny, adapter_path=adapter)


def test_an_adapter_that_lost_experts_is_refused(tiny):
    with pytest.raises(RefusedError, match="an adapter for each expert"):
        load(tiny, adapter_path=tiny / "megatron/b08_fsdp_loraexp_tp1ep2etp1")


def test_avlm_check_needs_no_bridge(check, tiny):  # noqa: F811
    values = {"model_path": tiny / "megatron/b08_fsdp_base_tp2ep1etp1", "hf_model_path": tiny / "config-only"}
    result = check(engine="megatron", **values)
    assert figure(result, "verdict").startswith("no row would fail")
    assert "in this Python, the run would be refused" in result.stderr


def test_an_adapter_that_cannot_be_merged_ends_a_comparison_before_megatron_loads(check, tiny, tmp_path):  # noqa: F811
    adapter = shutil.copytree(tiny / "megatron/b08_fsdp_loraall_tp1ep2etp1/iter_0000000", tmp_path / "adapter")
    edit_run_config(adapter, "peft", _target_="megatron.bridge.peft.dora.DoRA")
    values = {"model_path": tiny / "megatron/b08_fsdp_base_tp2ep1etp1", "hf_model_path": tiny / "config-only"}
    with pytest.raises(RefusedError, match="only plain LoRA can be merged"):
        check("--against=megatron", adapter_path=adapter, **values)


def test_the_root_beats_the_environment_which_beats_the_containers_folder(tmp_path, monkeypatch):
    write_checkout(tmp_path / "opt")
    assert locate._checkout() == tmp_path / "opt"
    monkeypatch.syspath_prepend(write_checkout(tmp_path / "installed") / "src")
    assert locate._checkout() is None
    monkeypatch.setenv(BRIDGE_ROOT, str(write_checkout(tmp_path / "root")))
    assert f"megatron-core 0.21.0 in {tmp_path}/root/3rdparty" in locate.import_bridge()
    assert sys.modules["megatron.bridge"].__file__.startswith(str(tmp_path / "root"))


@pytest.mark.parametrize(
    ("checkout", "message"),
    [
        ({"bridge": (0, 5, 1), "code": "raise SystemExit"}, r"needs megatron-bridge 0.8, but .* is 0.5.1.*==0.8.0"),
        ({"core": (0, 18, 2)}, r"needs megatron-core 0.21, but .* is 0.18.2"),
        ({"code": "import absent_kernels"}, r"import fails .*absent_kernels"),
        (None, "is not a checkout"),
    ],
)
def test_a_bridge_that_cannot_run_is_refused(tmp_path, monkeypatch, checkout, message):
    monkeypatch.setenv(BRIDGE_ROOT, str(write_checkout(tmp_path, **checkout) if checkout else tmp_path))
    with pytest.raises(RefusedError, match=message):
        locate.import_bridge()


def test_the_bootstrap_clones_the_pinned_tag_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(BRIDGE_BOOTSTRAP, "1")
    with pytest.raises(RefusedError, match="needs CACHE_DIR"):
        locate.import_bridge()
    monkeypatch.setenv("CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(RefusedError, match=r"can't clone .*does not exist.*git clone"):
        locate.import_bridge()

    upstream = write_checkout(tmp_path / "upstream")
    core = (upstream / "3rdparty/Megatron-LM").rename(tmp_path / "core")
    (tmp_path / "gitconfig").write_text('[user]\nname=test\nemail=test@example.com\n[protocol "file"]\nallow=always\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    git(core, "init", "add .", "commit -m core")
    git(upstream, "init", "submodule add ../core 3rdparty/Megatron-LM", "add .", "commit -m release")
    git(upstream, f"tag {locate.TAG}", "rm -r src", "commit -m later")
    capsys.readouterr()
    with ThreadPoolExecutor(4) as ranks:
        (checkout,) = set(ranks.map(lambda _: locate._checkout(), range(4)))
    assert capsys.readouterr().err.count("cloning") == 1
    upstream.rename(tmp_path / "offline")
    assert f"megatron-bridge 0.8.0 in {checkout}" in locate.import_bridge()
    assert checkout.is_relative_to(tmp_path / "cache")


def test_bridges_variables_get_a_notice_on_other_engines(monkeypatch, capsys):
    monkeypatch.setenv(BRIDGE_BOOTSTRAP, "1")
    make_spec(engine="megatron")
    assert BRIDGE_BOOTSTRAP not in capsys.readouterr().err
    make_spec()
    assert f"only engine megatron uses {BRIDGE_BOOTSTRAP}" in capsys.readouterr().err
