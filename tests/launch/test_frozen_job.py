"""What a submission freezes for its job: avlm's code, the libraries' identities, and private copies of secrets."""

import os
import shutil
import stat
import subprocess
import sys
from unittest import mock

import pytest

from avlm.config.launch_file import resolve_launch
from avlm.console import collect_warnings
from avlm.errors import RefusedError
from avlm.launch import rank
from avlm.launch.slurm import node
from avlm.launch.slurm.enter import PACKAGE
from avlm.launch.slurm.job import BatchJob
from avlm.launch.slurm.job_folder import JobFolder
from avlm.launch.slurm.libraries import require_same_libraries, source_files
from avlm.runs.job import JobSpec
from avlm.runs.result import Result
from tests.launch.site import Site, install_version
from tests.support.inputs import make_spec


@pytest.fixture
def write_job(tmp_path):
    def write_job(text=""):
        file = tmp_path / "launch.yaml"
        file.write_text(f"CACHE_DIR: {tmp_path}/cache\nLOGS_DIR: {tmp_path}/logs\nJOB_PYTHON: python\n{text}")
        with mock.patch.dict(os.environ):
            job = BatchJob(
                JobSpec.of(make_spec(base_output_dir=tmp_path / "out")), resolve_launch(cluster_params=str(file))
            )
            job.write()
        return job

    return write_job


@pytest.mark.parametrize(
    "keys, advice",
    [
        ("", ["set SLURM_MEM and CPUS_PER_NODE, or the job asks for all its memory and one CPU"]),
        ("SLURM_MEM: 100G", ["set CPUS_PER_NODE, or the job asks for one CPU"]),
        ("CPUS_PER_NODE: 8", ["set SLURM_MEM, or the job asks for all its memory"]),
        ("SLURM_MEM: 100G\nCPUS_PER_NODE: 8", []),
    ],
)
def test_on_a_shared_node_only_what_is_unset_is_asked_for(write_job, keys, advice):
    with collect_warnings() as warnings:
        write_job(f"use_exclusive: 0\n{keys}")
    assert [warning.message.removeprefix("on a shared node, ") for warning in warnings] == advice


def test_the_copy_has_all_that_avlms_packages_hold(write_job):
    copy = write_job().folder.code / "avlm"
    packages = [file.parent for file in copy.rglob("__init__.py")]
    assert {copy / "evals/report", copy / "families/omni/bridge"} <= set(packages)
    for package in packages:
        original = PACKAGE / package.relative_to(copy)
        files = [file for file in original.iterdir() if file.is_file() and file.suffix != ".md"]
        assert {file.name: file.read_bytes() for file in package.iterdir() if file.is_file()} == {
            file.name: file.read_bytes() for file in files
        }


def test_users_files_inside_the_package_are_no_part_of_the_code(tmp_path):
    code = ["__init__.py", "inference/__init__.py", "inference/common/__init__.py", "inference/common/page.css"]
    theirs = [
        "inference/outputs/run/notes.txt", "inference/logs/run/job_1/code/avlm/__init__.py", "inference/my_local.yaml",
        "inference/automodel/slurm/launch_local.yaml", "inference/eval.jsonl", "inference/.venv/__init__.py",
    ]  # fmt: skip
    for name in code + theirs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [str(file.relative_to(tmp_path)) for file in source_files(tmp_path)] == code


def test_a_token_is_copied_only_to_files_that_were_never_open_to_others(write_job, tmp_path):
    old = tmp_path / "logs/submitted_config/launch_local.yaml"
    old.parent.mkdir(parents=True)
    old.write_text("an earlier submission's")
    umask = os.umask(0)
    try:
        with old.open() as reader, mock.patch("os.chmod", side_effect=AssertionError("too late")):
            write_job("HF_TOKEN: hf_secret\n")
            assert reader.read() == "an earlier submission's"
    finally:
        os.umask(umask)
    files = [file for folder in ("logs", "out", "cache") for file in (tmp_path / folder).rglob("*") if file.is_file()]
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in files if b"hf_secret" in file.read_bytes()}
    assert modes == {"launch_local.yaml": 0o600, "environment.json": 0o600}


def test_the_first_node_records_the_libraries_and_later_starts_must_have_them(tmp_path, monkeypatch):
    job, settings = JobFolder(tmp_path), JobSpec.of(make_spec())
    monkeypatch.syspath_prepend(install_version(tmp_path / "first", "transformers", "5.1"))
    require_same_libraries(job, settings)
    monkeypatch.syspath_prepend(install_version(tmp_path / "unrelated", "pytest", "1"))
    require_same_libraries(job, settings)
    monkeypatch.syspath_prepend(install_version(tmp_path / "second", "transformers", "5.2"))
    with pytest.raises(RefusedError, match=r"changed: transformers was 5\.1 and is 5\.2\. Undo that and submit again"):
        require_same_libraries(job, settings)


def test_a_loader_plug_in_that_is_edited_under_the_same_version_is_a_change(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_version(tmp_path, "acme", "1"))
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[avlm.loaders]\nacme = acme.loader:load\n")
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/loader.py").write_text("SCALE = 1")
    job, settings = JobFolder(tmp_path), JobSpec.of(make_spec(model_name="acme"))
    require_same_libraries(job, settings)
    (tmp_path / "acme/loader.py").write_text("SCALE = 2")
    with pytest.raises(RefusedError, match=r"the loader acme was acme\.loader:load \(code \w+\) and is"):
        require_same_libraries(job, settings)


def test_a_pull_in_bridges_checkout_is_a_change(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_BRIDGE_ROOT", str(tmp_path))
    (tmp_path / "src/megatron/bridge").mkdir(parents=True)
    job, settings = JobFolder(tmp_path), JobSpec.of(make_spec(engine="megatron"))
    require_same_libraries(job, settings)
    (tmp_path / "src/megatron/bridge/new.py").touch()
    with pytest.raises(RefusedError, match="the code in MEGATRON_BRIDGE_ROOT was"):
        require_same_libraries(job, settings)


def test_a_restarted_rank_refuses_other_libraries(tmp_path, monkeypatch):
    settings = JobSpec.of(make_spec())
    (tmp_path / rank.SETTINGS_FILE).write_text(settings.model_dump_json(indent=2))
    require_same_libraries(JobFolder(tmp_path), settings)
    monkeypatch.syspath_prepend(install_version(tmp_path / "later", "av", "99"))
    rank.main(tmp_path, job=tmp_path)
    with pytest.raises(RefusedError, match=r"av was .* and is 99"):
        Result.model_validate_json((tmp_path / rank.RESULT_FILE).read_bytes()).unwrap()


def run_script(job, tmp_path):
    """As Slurm would, with an srun that only says that it was reached, and from where."""
    site = Site(tmp_path / f"site_{len(list(tmp_path.glob('site_*')))}")
    site.put_on_path("srun", 'echo "srun in $(pwd)"')
    site.put_on_path("scontrol", "exit 0")
    slurm = {"SLURM_JOB_ID": "41", "SLURM_JOB_NAME": "mine", "SLURM_JOB_NODELIST": "n1"}
    return subprocess.run(["bash", job.folder.script], env=site.variables | slurm, capture_output=True, text=True)


def test_a_job_outlives_its_working_directory_but_refuses_a_rebuilt_image(write_job, tmp_path, monkeypatch):
    monkeypatch.setattr("avlm.launch.slurm.commands.has_pyxis", lambda: True)
    image, checkout = tmp_path / "nemo.sqsh", tmp_path / "checkout"
    image.write_text("old")
    checkout.mkdir()
    job = write_job(f"CONTAINER_IMAGE: {image}\nCONTAINER_OVERLAY: 0\nWORKDIR: {checkout}\n")
    shutil.rmtree(checkout)
    assert f"srun in {checkout}\n" in run_script(job, tmp_path).stdout

    image.write_text("newer")
    assert "srun in" not in run_script(job, tmp_path).stdout
    assert job.folder.exit_status() == 2
    assert job.folder.cause().startswith(f"the image {image} has changed since the job was submitted. Undo that")


def test_frozen_settings_that_this_avlm_cannot_read_are_refused_with_the_mend(tmp_path, monkeypatch):
    job = JobFolder(tmp_path)
    job.settings.write_text(JobSpec.of(make_spec()).model_dump_json().replace('"video_fps"', '"frame_rate"'))
    flags = [f"--start={tmp_path}/start_0", "--ranks=1", "--address=127.0.0.1", "--port=0", f"--scratch={tmp_path}/s"]
    monkeypatch.setattr(sys, "argv", ["node", *flags])
    monkeypatch.setattr(node, "interrupt_on_signals", lambda: None)
    with mock.patch.dict(os.environ, SLURM_PROCID="0", SLURM_NTASKS="1"):
        assert node.main() == 2
    assert "frame_rate" in job.refusal.read_text()
    assert "Submit the job again" in job.cause()
