"""The overlay, with the real pip, a few tiny wheels for an index, and a bare virtual environment for an image."""

import ensurepip
import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from avlm.config.launch import Launch
from avlm.errors import RefusedError
from avlm.launch.slurm import enter
from avlm.launch.slurm.overlay import Overlay, own_requirements
from tests.launch.site import AWKWARD, finish

VERSION = "{}.{}".format(*sys.version_info)
REQUIREMENTS = ["torch>=2", "transformers>=5", "numpy>=1", "accelerate"]
SHOW_VERSIONS = "import avlm, torch, numpy, transformers as t, accelerate; print(torch.V, numpy.V, t.V, accelerate.V)"


def write_wheel(folder, name, version, needs=()):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"V = {version}\n")
        info = f"{name}-{version}.dist-info"
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        wheel.writestr(f"{info}/METADATA", "\n".join([*lines, *(f"Requires-Dist: {other}" for other in needs)]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index"
    folder.mkdir()
    pip = next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"), None)
    shutil.copy(pip or next(Path("/usr/share/python-wheels").glob("pip-*.whl")), folder)  # Debian keeps it apart
    for name, version, needs in [("transformers", 5, ["numpy"]), ("numpy", 2, []), ("accelerate", 1, ["torch"])]:
        write_wheel(folder, name, version, needs)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(folder)}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    return folder


@pytest.fixture
def image(tmp_path):
    """Its Python. It has no pip, and an old transformers."""
    venv.create(tmp_path / "image", symlinks=True)
    for name, version in [("torch", 2.11), ("numpy", 1), ("transformers", 4)]:
        with zipfile.ZipFile(write_wheel(tmp_path, name, version)) as wheel:
            wheel.extractall(tmp_path / f"image/lib/python{VERSION}/site-packages")
    return tmp_path / "image/bin/python"


def plan(tmp_path, image="nemo.sqsh", version=VERSION, requirements=REQUIREMENTS):
    return Overlay.plan(Launch(cache_dir=tmp_path / AWKWARD, container_python_version=version), image, requirements)


def start_node(image, overlay, tmp_path, node=0):
    file = tmp_path / f"environment_{node}.json"
    described = {"overlay": overlay.model_dump(mode="json"), "scratch": str(tmp_path / f"scratch_{node}")}
    file.write_text(json.dumps({"variables": {}, "in_container": True, **described}))
    (tmp_path / "pins.txt").write_text("transformers==4\n")
    return subprocess.Popen(
        [image, enter.__file__, file, "python", "-P", "-c", SHOW_VERSIONS],
        env={"PIP_CONSTRAINT": str(tmp_path / "pins.txt")}, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
    )  # fmt: skip


def test_nodes_that_start_together_install_what_the_image_lacks_once(index, image, tmp_path):
    overlay = plan(tmp_path)
    overlay.download()
    shutil.rmtree(index)
    overlay.download()

    nodes = [finish(node) for node in [start_node(image, overlay, tmp_path, number) for number in range(4)]]
    assert [node.stdout for node in nodes] == ["2.11 1 5 1\n"] * 4
    assert sum("preparing the overlay" in node.stderr for node in nodes) == 1


def test_wheels_for_another_python_are_refused_with_the_mend(image, tmp_path):
    refused = finish(start_node(image, plan(tmp_path, version="3.99"), tmp_path), expect=2)
    assert f"set CONTAINER_PYTHON_VERSION={VERSION}" in refused.stderr


def test_an_overlay_that_was_deleted_with_its_wheels_is_refused_with_the_mend(image, tmp_path):
    assert "are gone; submit again" in finish(start_node(image, plan(tmp_path), tmp_path), expect=2).stderr


def test_a_failed_download_leaves_nothing_that_looks_complete(index, tmp_path):
    overlay = plan(tmp_path, requirements=["numpy", "peft"])
    with pytest.raises(RefusedError, match="peft"):
        overlay.download()
    assert [path.suffix for path in overlay.wheels.parent.iterdir()] == [".lock"]


def test_an_image_rebuilt_at_the_same_path_gets_a_new_overlay_from_the_same_wheels(tmp_path):
    (tmp_path / "nemo.sqsh").write_text("old")
    old = plan(tmp_path, str(tmp_path / "nemo.sqsh"), requirements=own_requirements())
    (tmp_path / "nemo.sqsh").write_text("newer")
    new = plan(tmp_path, str(tmp_path / "nemo.sqsh"), requirements=own_requirements())
    assert (new.wheels == old.wheels, new.folder == old.folder) == (True, False)
    assert any(line.startswith("av>") for line in new.requirements)
    assert not any(line.startswith("torch") for line in new.requirements)
