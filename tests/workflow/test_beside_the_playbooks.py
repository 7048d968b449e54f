"""avlm and a checkout of the playbooks, which has a package of the same name."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from avlm.errors import RefusedError
from avlm.launch.slurm.libraries import take_snapshot
from avlm.workflow.link import PIPELINE, link, our_scripts, unlink
from tests.evals.folders import record, write_run
from tests.launch.site import CHECKOUT
from tests.workflow.playbooks import THEIR_MODULES, write_playbooks

IMPORTS = f"""
import importlib, sys
import avlm.training.automodel.dataset
assert "pydantic" not in sys.modules
for name in {list(THEIR_MODULES)}:
    if name != "avlm.inference.common.run_inference":
        assert importlib.import_module(name).THEIRS
from importlib.util import find_spec
from avlm import Summary, run
from avlm.inference.common.models import find_family
print(find_spec("avlm.inference.common.run_inference").origin)
"""
MCQ = "avlm/evals/scripts/run_mcq_eval.sh"


def snapshot(top):
    files = (path for path in top.rglob("*") if not path.is_dir())
    return {path: (path.is_symlink(), path.stat().st_mode, path.read_bytes()) for path in files}


@pytest.fixture(params=["standard", "editable"])
def installed(request, tmp_path):
    """A new environment, which borrows this one's dependencies but not its link to the checkout."""
    (wheel,) = WheelBuilder(str(CHECKOUT)).build(directory=str(tmp_path), versions=[request.param])
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    shutil.unpack_archive(wheel, packages, "zip")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return tmp_path / "env/bin/python", packages if request.param == "standard" else CHECKOUT


def test_their_modules_import_beside_ours_and_their_scripts_become_ours(installed, tmp_path):
    (python, ours), top = installed, write_playbooks(tmp_path / "playbooks")

    def run(*command, cwd=tmp_path, **variables):
        done = subprocess.run(command, cwd=cwd, env={"PATH": "/usr/bin:/bin", **variables}, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    run(python, "-m", "avlm", "link", ".", cwd=top)
    for where in ({"cwd": top}, {"PYTHONPATH": str(top)}):
        assert run(python, "-c", IMPORTS, **where) == f"{ours}/avlm/inference/common/run_inference.py\n"
    assert (top / PIPELINE).resolve() == ours / PIPELINE
    write_run(top / "out", [record(0)])
    run("bash", top / MCQ, INFERENCE_DIR="out")
    assert (top / "out/mcq/mcq_results.json").exists()


def test_linking_is_repeatable_and_undoing_it_leaves_every_file_as_it_was(tmp_path):
    top = write_playbooks(tmp_path)
    (top / PIPELINE).chmod(0o750)
    (top / MCQ).unlink()
    before = snapshot(top)
    assert len(link(top)) == len(link(top)) == 12
    changed = {path.relative_to(top) for path, file in before.items() if snapshot(top)[path] != file}
    assert changed == set(our_scripts()) - {Path(MCQ)}
    unlink(top)
    assert snapshot(top) == before


def test_no_version_of_their_script_is_lost(tmp_path):
    top = write_playbooks(tmp_path)
    link(top)
    (top / PIPELINE).unlink()
    (top / PIPELINE).write_text("as a pull left it")
    with pytest.raises(RefusedError, match="move one away"):
        link(top)
    unlink(top)
    versions = {path.read_text() for path in (top / PIPELINE).parent.glob("*pipeline*")}
    assert versions == {"as a pull left it", f"echo their {PIPELINE.name}\n"}


def test_only_their_checkout_is_linked(tmp_path):
    for folder in (CHECKOUT, tmp_path):
        with pytest.raises(RefusedError, match="not a checkout of the playbooks"):
            link(folder)
    top = write_playbooks(tmp_path)
    shutil.rmtree(top / "avlm/evals/scripts")
    (top / "avlm/evals/scripts").symlink_to(CHECKOUT / "avlm/evals/scripts")
    with pytest.raises(RefusedError, match="avlm's own folder"):
        unlink(top)


def test_relative_paths_start_at_the_first_checkout_on_the_way(site, top, tmp_path):
    shutil.copy(site.data, top / "theirs.jsonl")
    starter = "avlm/inference/automodel/slurm/sbatch/sbatch_starter.sh"
    (tmp_path / "first").symlink_to((top / starter).relative_to(tmp_path))
    (tmp_path / "second").symlink_to("first")
    site.settings["video_root"] = str(site.folder)
    shown = site.run("bash", tmp_path / "second", DRY_RUN="1", DATA_PATH="theirs.jsonl").stderr
    assert str(top / "theirs.jsonl") in shown


def test_a_login_node_with_an_old_python_is_told_one_command_and_needs_no_activation(site, tmp_path):
    checkout = tmp_path / "our checkout"
    take_snapshot(checkout)
    for script in CHECKOUT.glob("avlm/**/*.sh"):
        (checkout / script.relative_to(CHECKOUT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(script, checkout / script.relative_to(CHECKOUT))
    site.put_on_path("python3", "echo 'Unknown option: -P' >&2; exit 2")
    del site.variables["AVLM_PYTHON"], site.variables["PYTHONPATH"]
    run = write_run(tmp_path / "out", [record(0)])

    command = site.run("bash", checkout / MCQ, INFERENCE_DIR=str(run), expect=2).stderr.splitlines()[-1]
    site.run("bash", "-c", command.replace("bash", "test -f", 1))
    (checkout / ".venv-login").symlink_to(sys.prefix)
    site.run("bash", checkout / MCQ, INFERENCE_DIR=str(run))
    assert "AVLM_PYTHON python3 is not" in site.run("bash", checkout / MCQ, AVLM_PYTHON="python3", expect=2).stderr
