"""What a node's first program checks and sets."""

import json
import subprocess
import sys
import tomllib

import pytest

from avlm.launch.slurm import enter
from tests.launch.site import CHECKOUT, install_version


@pytest.fixture
def plan(tmp_path):
    places = {"scratch": str(tmp_path / "scratch"), "refusal_file": str(tmp_path / "refusal")}
    return {"variables": {}, "in_container": True, "overlay": None, **places}


@pytest.mark.parametrize("version, status", [("2.9.1", 2), ("2.11.0a0+eb65b36.nv26.2", 0), ("2.15.0a0", 2)])
def test_a_torch_outside_the_supported_range_is_refused(plan, tmp_path, version, status):
    (tmp_path / "plan").write_text(json.dumps(plan))
    variables = {"PYTHONPATH": str(install_version(tmp_path / "image", "torch", version)), "SLURMD_NODENAME": "n2"}
    command = [sys.executable, enter.__file__, tmp_path / "plan", "python", "-c", ""]
    assert subprocess.run(command, env=variables).returncode == status
    if status:
        assert (tmp_path / "refusal").read_text().startswith(f"node n2: {sys.executable} has torch {version}, and")


def test_the_supported_range_is_the_packages():
    dependencies = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert "torch>={}.{},<{}.{}".format(*enter.OLDEST_TORCH, *enter.FIRST_UNSUPPORTED_TORCH) in dependencies


@pytest.mark.parametrize("has_libcuda, own", [(True, None), (True, "/mine"), (False, None)])
def test_triton_is_led_to_apptainers_libcuda_unless_the_user_chose_one(plan, tmp_path, monkeypatch, has_libcuda, own):
    if has_libcuda:
        (tmp_path / "libcuda.so.1").touch()
    monkeypatch.setattr(enter, "APPTAINER_LIBRARIES", str(tmp_path))
    monkeypatch.setattr(enter, "_variables", {})
    enter._prepare(plan | {"variables": {"TRITON_LIBCUDA_PATH": own} if own else {}})
    assert enter._variables.get("TRITON_LIBCUDA_PATH") == (own or (str(tmp_path) if has_libcuda else None))
