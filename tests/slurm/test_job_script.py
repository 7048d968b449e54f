"""Submitting, racing, requeueing and cancelling under a real Slurm, with nodes that load no model."""

import json
import shlex
import shutil
import sys
import uuid
from pathlib import Path

import pytest
import yaml

from avlm.runs.info import Attempt
from tests.launch.site import AWKWARD, finish, install_version, script
from tests.slurm.cluster import wait_until
from tests.support.inputs import run_info


@pytest.fixture
def site(site):
    stand_in = shlex.join([sys.executable, str(Path(__file__).with_name("stand_in_node.py"))])
    site.launch["JOB_PYTHON"] = str(site.put_on_path("stand-in", f'exec {stand_in} "$@"'))
    return site


def submit(site, *arguments, **options):
    return site.avlm("submit", *arguments, **options).stdout.removeprefix("Submitted batch job ").strip()


def seen_by_nodes(site, start=0, nodes=2):
    def records():
        paths = sorted(site.logs.glob(f"job_*/start_{start}/seen_*.json"))
        return len(paths) >= nodes and [json.loads(path.read_text()) for path in paths]

    return wait_until(records, site.log)


def wait_for_the_end(site, cluster):
    wait_until(lambda: not cluster.live_jobs(), site.log)


def test_a_job_from_inside_an_allocation_gets_text_as_text_and_nothing_of_that_allocation(site):
    site.launch |= {"MY_NOTE": f"{AWKWARD} ${{HOME}}", "STAND_IN_STATUS": 3}
    leaks = {"SLURM_CPU_BIND": "mask_cpu:0xff00", "SLURM_CPUS_PER_TASK": "64", "MASTER_ADDR": "127.0.0.9"}
    job_id = submit(site, "--wait", expect=3, SLURM_JOB_ID="999", SBATCH_PARTITION="closed", partition="batch", **leaks)

    first, second = seen_by_nodes(site)
    assert {first["variables"]["SLURMD_NODENAME"], second["variables"]["SLURMD_NODENAME"]} == {"n1", "n2"}
    variables = second["variables"]
    assert not leaks.items() & variables.items()
    assert "--address=127.0.0.1" in second["arguments"]
    assert variables["MY_NOTE"] == f"{AWKWARD} {site.variables['HOME']}"
    assert variables["HF_HOME"] == str(site.folder / "cache/huggingface")
    assert variables["SLURM_JOB_NAME"] == f"avlm-infer-{AWKWARD}"
    assert second["folder"] == str(site.folder)
    assert "starts on n[1-2]" in next(site.logs.glob(f"avlm-infer-*_{job_id}_*.log")).read_text()
    assert yaml.safe_load((site.logs / "submitted_config/inference.yaml").read_text()) == site.settings
    assert (site.logs / "submitted_config/launch_local.yaml").read_text() == site.launch_file.read_text()


def test_the_starter_script_submits_a_job(site, cluster):
    site.launch["STAND_IN_STATUS"] = 0
    job_id = site.run("bash", script("automodel", "sbatch_starter.sh")).stdout.split()[-1]
    assert [node["variables"]["SLURM_JOB_ID"] for node in seen_by_nodes(site)] == [job_id, job_id]
    wait_for_the_end(site, cluster)


def test_scancel_ends_a_job_for_good_even_after_a_warning(site, cluster):
    waiting = site.start(sys.executable, "-m", "avlm", "submit", "--wait", STAND_IN_IS_DEAF="1")
    job_id = seen_by_nodes(site)[0]["variables"]["SLURM_JOB_ID"]
    cluster.run("scancel", "--batch", "--signal=USR1", job_id)
    wait_until(lambda: list(site.logs.glob("job_*/start_0/stop")))
    cluster.run("scancel", job_id)
    finish(waiting, expect=4)
    assert cluster.state(job_id) == "CANCELLED"
    assert "requeueing" not in site.log()


def test_a_pre_empted_job_requeues_but_only_so_often(site, cluster):
    # Slurm shows this state until all nodes have taken a signal, which a slow one makes last.
    site.put_on_path("scontrol", f'{shutil.which("scontrol")} "$@" | sed s/JobState=RUNNING/JobState=SIGNALING/')
    job_id = submit(site, partition="spare", MAX_REQUEUES="1", STAND_IN_IS_DEAF="1", REQUEUE_WARNING_SECONDS="2")
    seen_by_nodes(site)
    cluster.run("sbatch", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    seen_by_nodes(site, start=1)

    cluster.run("scancel", "--batch", "--signal=USR1", job_id)  # these nodes ignore it, and aren't waited for
    wait_for_the_end(site, cluster)
    assert site.log().count("requeueing") == 1
    assert "not requeued: MAX_REQUEUES is 1" in site.log()
    assert site.status()["slurm_jobs"][0]["exit_status"] == 4


def test_a_node_that_fails_ends_the_job_at_once(site):
    submit(site, "--wait", expect=1, STAND_IN_CRASH="5")
    assert "requeueing" not in site.log()


def test_a_job_whose_libraries_change_in_the_queue_is_refused_and_says_so(site, cluster, tmp_path):
    earlier = run_info(5)
    earlier.attempts.append(Attempt(outcome="finished"))
    site.run_dir.mkdir(parents=True)
    earlier.write(site.run_dir)
    del site.launch["JOB_PYTHON"]
    site.launch["PYTHONPATH"] = f"{install_version(tmp_path / 'libraries', 'av', '18')}:${{PYTHONPATH}}"
    waiting = site.start(sys.executable, "-m", "avlm", "submit", "--wait", partition="closed")
    job_id = waiting.stdout.readline().split()[-1]
    shutil.rmtree(tmp_path / "libraries")
    install_version(tmp_path / "libraries", "av", "19")
    cluster.run("scontrol", "update", f"JobId={job_id}", "Partition=batch")

    cause = "the job's libraries have changed: av was 18 and is 19."
    assert f"error: {cause}" in finish(waiting, expect=2).stderr
    state, shown_cause, earlier_run, _ = site.avlm("status", site.run_dir).stdout.splitlines()
    assert state == "state    refused"
    assert shown_cause.startswith(f"cause    {cause}")
    assert "an earlier run's: finished, 0 of 5 rows" in earlier_run


def test_of_racing_accounts_only_one_runs_even_if_all_start(site, cluster):
    site.put_on_path("scancel", "exit 0")  # as if it came too late
    site.launch |= {"num_nodes": 1, "SLURM_ACCOUNT_RACE": True, "SLURM_ACCOUNTS_RACE": ["red", "green", "blue"]}
    racing = site.start(sys.executable, "-m", "avlm", "submit", partition="closed")
    wait_until(lambda: list(site.logs.glob("job_*/rivals")))
    cluster.run("scontrol", "update", f"JobId={','.join(cluster.live_jobs())}", "Partition=batch")
    winner = finish(racing).stdout.split()[-1]

    wait_until(lambda: cluster.live_jobs() == [winner])
    (seen,) = seen_by_nodes(site, nodes=1)
    account = seen["variables"]["SLURM_JOB_ACCOUNT"]
    assert (site.logs / "race_jobs.tsv").read_text() == f"account\tjob_id\n{account}\t{winner}\n"
    assert [job["job_id"] for job in site.status()["slurm_jobs"]] == [winner]


def test_a_race_is_settled_without_its_submitter(site, cluster):
    racing = site.start(sys.executable, "-m", "avlm", "submit", partition="closed", SLURM_ACCOUNTS="red green")
    assert any(line.startswith("racing") for line in racing.stderr)
    racing.kill()
    racing.communicate()
    red, green = sorted(cluster.live_jobs(), key=int)
    cluster.run("scontrol", "update", f"JobId={green}", "Partition=batch")
    wait_until(lambda: cluster.state(red) == "CANCELLED")
    assert seen_by_nodes(site)[0]["variables"]["SLURM_JOB_ACCOUNT"] == "green"


def test_one_refused_account_leaves_no_job_queued(site, cluster):
    refuse = 'case "$*" in *--account=green*) echo Invalid account >&2; exit 1;; esac'
    site.put_on_path("sbatch", f'{refuse}\nexec {shutil.which("sbatch")} "$@"')
    refused = site.avlm("submit", expect=2, partition="closed", SLURM_ACCOUNTS="red green")
    assert "Slurm refused the job: Invalid account" in refused.stderr
    assert not cluster.live_jobs()


def test_status_shows_queued_jobs_and_a_second_one_waits_for_the_first(site, cluster):
    first, second = submit(site, partition="closed"), submit(site)
    assert f"afterany:{first}" in cluster.run("scontrol", "show", "job", second)
    status = site.status()
    assert status["state"] == "queued"
    assert [(job["job_id"], job["state"]) for job in status["slurm_jobs"]] == [(first, "PENDING"), (second, "PENDING")]
    assert f"slurm    job {second} PENDING" in site.avlm("status", site.run_dir, SQUEUE_PARTITION="spare").stdout
    assert f"slurm    job {second} UNKNOWN" in site.avlm("status", site.run_dir, PATH="").stdout


def test_an_image_is_refused_without_pyxis(site, cluster):
    (site.folder / "nemo.sqsh").touch()
    assert "needs pyxis" in site.avlm("submit", expect=2, CONTAINER_IMAGE="nemo.sqsh").stderr
    assert not site.logs.exists()


def test_pyxis_options_pass_through_srun(site, pyxis, tmp_path):
    (site.folder / "nemo.sqsh").touch()
    site.launch |= {"CONTAINER_IMAGE": "nemo.sqsh", "CONTAINER_OVERLAY": False, "CONTAINER_MOUNT_HOST": ["/srv"]}
    cache = Path(f"/srv/avlm-test-{uuid.uuid4().hex}")  # under /tmp it wouldn't be mounted
    submit(site, "--wait", STAND_IN_STATUS="0", TRITON_CACHE_DIR=str(cache))
    cache.rmdir()  # the nodes have made it
    nodes = seen_by_nodes(site)
    assert nodes
    for seen in nodes:
        variables = seen["variables"]
        assert variables["STUB_IMAGE"] == str(site.folder / "nemo.sqsh")
        assert variables["STUB_WORKDIR"] == str(site.folder)
        assert set(variables["STUB_MOUNTS"].split(",")) == {f"{p}:{p}" for p in ("/srv", tmp_path)}
