"""What submit and shell do before they ask Slurm for anything."""

import shlex
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from avlm.errors import RefusedError
from avlm.launch.slurm.containers import mounts_for
from avlm.runs.heartbeat import Heartbeat
from avlm.runs.info import Attempt
from avlm.runs.job import JobSpec
from avlm.runs.journal import Journal
from tests.launch.site import AWKWARD, Site, script
from tests.support.inputs import hf_row, run_info, write_rows

WITHOUT_HEAVY_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "av", "PIL", "psutil"]))
from avlm.cli import main
main()
"""


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def sbatch_options(job_script):
    header = "\n".join(line[2:] for line in job_script.splitlines()[1:] if line.startswith("# ") and "--" in line)
    return set(shlex.split(header.replace("\\\n", "").rstrip("\\")))


@pytest.mark.parametrize("backend", ["automodel", "megatron-bridge"])
def test_a_dry_run_prints_a_sound_script_and_changes_nothing(site, backend, tmp_path):
    site.launch |= {"GPUS_PER_NODE": 8, "SLURM_ACCOUNTS": ["team"], "PARTITIONS": ["big"], "MY_TOKEN": "secret"}
    printed = site.run("bash", script(backend, "sbatch_starter.sh"), DRY_RUN="1", CUDA_CACHE_PATH="/mine")

    assert sbatch_options(printed.stdout) >= {
        f"--job-name=avlm-infer-{AWKWARD}-team", "--account=team", "--partition=big", "--nodes=2", "--gpus-per-node=8",
        "--exclusive", "--mem=0", "--time=4:00:00", "--signal=B:USR1@180", "--requeue",
    }  # fmt: skip
    assert "--ranks=8" in printed.stdout
    assert "export TRITON_CACHE_DIR=/tmp/avlm-" in printed.stdout
    assert "export CUDA_CACHE_PATH=/mine\n" in printed.stdout
    assert ("expandable_segments" in printed.stdout) == (backend == "automodel")
    assert "secret" not in printed.stdout + printed.stderr
    assert not any(path.exists() for path in (site.logs, site.run_dir, site.folder / "cache"))
    (tmp_path / "job.sh").write_text(printed.stdout)
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent)
    about_awkward_names = "--exclude=SC2016,SC2089,SC2090"
    site.run(*([shellcheck, about_awkward_names] if shellcheck else ["bash", "-n"]), tmp_path / "job.sh")


def test_the_login_nodes_checks_leave_out_what_only_the_jobs_python_can_use(site):
    site.launch |= {"PYTHONHOME": "/opt/the-images-own", "JOB_PYTHON": "/opt/the-images-own/bin/python"}
    assert "\nweights " in site.avlm("submit", "--dry-run").stderr


def test_a_login_node_needs_no_torch(site):
    light = (sys.executable, "-c", WITHOUT_HEAVY_PACKAGES)
    assert "has no torch; set CONTAINER_IMAGE or JOB_PYTHON" in site.run(*light, "submit", "--dry-run", expect=2).stderr
    site.put_on_path("sbatch", r"printf 'Caf\351 cluster\n41;cluster\n'")  # after a site's banner, in Latin-1
    site.put_on_path("squeue", "echo Unable to contact slurm controller >&2; exit 1")
    assert site.run(*light, "submit", JOB_PYTHON="/opt/python").stdout == "Submitted batch job 41\n"
    assert "job 41 UNKNOWN" in site.run(*light, "status", site.run_dir).stdout
    assert "--job-name=avlm_infer_automodel" in site.run(*light, "shell", "--dry-run", JOB_PYTHON="python").stdout


def test_waiting_outlasts_a_failed_squeue(site):
    site.put_on_path("sbatch", 'for script; do :; done; echo 3 >"$(dirname "$script")/exit_status"; echo 41')
    site.put_on_path("squeue", 'echo >>"$0.calls"; [ "$(wc -l <"$0.calls")" -gt 7 ] || { echo timed out >&2; exit 1; }')
    assert site.avlm("submit", "--wait", expect=3, RACE_POLL_INTERVAL="0.01").stderr.count("asking again") == 7


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"DATA_PATH": "config.yaml"}, "line 1"),
        ({"MODEL_PATH": "/no/such/model"}, "does not exist"),
        ({"MODEL_PATH": "some/model"}, "/cache/huggingface"),
        ({"CONTAINER_IMAGE": "/no/such.sqsh"}, "does not exist"),
        ({"CONTAINER_IMAGE": "model", "PATH": ""}, "neither apptainer nor singularity"),
        ({"REQUEUE_WARNING_SECONDS": "600", "SLURM_TIME_LIMIT": "10"}, "leaves none of SLURM_TIME_LIMIT"),
        ({"LOGS_DIR": "clip.mp4/logs"}, "/clip.mp4 is not a folder that you may write to; check LOGS_DIR"),
    ],
)
def test_what_would_fail_in_the_job_is_refused_now(site, variables, message):
    assert message in site.avlm("submit", "--dry-run", expect=2, **variables).stderr


def test_a_wrong_loader_too_many_ranks_and_missing_clips_are_refused_now(site):
    assert "is not a loader" in site.avlm("submit", "--dry-run", "--set=model_name=omni", expect=2).stderr
    refused = site.avlm("submit", "--dry-run", "--set=device=auto", expect=2, NPROC_PER_NODE="2")
    assert "need as many GPUs" in refused.stderr
    (site.folder / "clip.mp4").unlink()
    assert "none of the 1 clips exists" in site.avlm("submit", "--dry-run", expect=2).stderr


def test_warnings_about_the_launch_go_to_the_job_with_its_settings(site):
    site.put_on_path("sbatch", "echo 41")
    site.launch |= {"VIDEO_FPS": 4, "use_exclusive": 0, "JOB_PYTHON": "python"}
    site.avlm("submit")
    (frozen,) = site.logs.glob("job_*/settings.json")
    ignored_key, shared_node = JobSpec.model_validate_json(frozen.read_bytes()).common.warnings
    assert "VIDEO_FPS is only exported" in ignored_key.message
    assert "on a shared node" in shared_node.message
    assert (ignored_key.affects_scores, shared_node.affects_scores) == (True, False)


def test_submit_shows_the_frame_settings_that_the_job_will_have(site):
    (recipe := site.folder / "model/config.yaml").write_text("dataset: {video_sample_fps: 0.5}")
    lines = site.avlm("submit", "--dry-run").stderr.splitlines()
    assert [line.split(maxsplit=1)[1] for line in lines if line.startswith("video_fps ")] == [f"0.5  [{recipe}]"]


def test_what_submit_or_shell_would_ignore_is_refused(site):
    assert "a shell has one node" in site.avlm("shell", "--dry-run", expect=2, num_nodes="2").stderr
    site.launch["LOG_DIR"] = "logs"
    for command in ("submit", "shell"):
        assert "did you mean LOGS_DIR?" in site.avlm(command, "--dry-run", expect=2).stderr


def test_rows_that_will_fail_are_a_warning_now(site):
    (site.folder / "empty.mp4").touch()
    failing = [hf_row("empty.mp4", "Who?"), hf_row("absent.mp4", "Who?"), {"id": 3}]
    write_rows(site.data, failing)
    assert "every row would fail" in site.avlm("submit", "--dry-run", expect=2).stderr
    write_rows(site.data, [*failing, hf_row("clip.mp4", "Who?")])
    message = site.avlm("submit", "--dry-run").stderr
    assert "3 rows will fail" in message
    assert "1 row: the file is empty" in message
    assert f"line 2: {site.folder}/absent.mp4" in message


def test_resuming_another_run_is_refused_now_if_it_has_answers(site):
    earlier = run_info(1, video_fps=1)
    earlier.attempts.append(Attempt())
    site.run_dir.mkdir(parents=True)
    earlier.write(site.run_dir)
    site.avlm("submit", "--dry-run", RESUME="1")
    with closing(Journal(site.run_dir, 0)) as journal:
        journal.append({"index": 0, "inference_status": "success", "finish_reason": "stop"})
    message = site.avlm("submit", "--dry-run", expect=2, RESUME="1").stderr
    assert "video_fps was 1.0 and is 2.0" in message
    assert "dtype" not in message


def test_a_job_that_is_starting_is_not_mistaken_for_the_finished_run_before_it(site):
    earlier = run_info(1)
    earlier.attempts.append(Attempt(outcome="finished"))
    site.run_dir.mkdir(parents=True)
    earlier.write(site.run_dir)
    site.put_on_path("sbatch", "echo 41")
    site.avlm("submit", JOB_NAME="mine")
    site.put_on_path("squeue", "echo '41|RUNNING|None|n1|3:00|mine'")
    assert site.status()["state"] == "starting"
    site.put_on_path("squeue", "echo '41|RUNNING|None|n1|3:00|a later job with the same id'")
    assert site.status()["state"] == "not started"


def test_a_killed_rank_does_not_look_alive_once_its_job_has_ended(site):
    (site.run_dir / "status").mkdir(parents=True)
    beat = Heartbeat(rank=0, slurm_job_id="41", time=time.time() + 3600)
    (site.run_dir / "status/rank_0.json").write_text(beat.model_dump_json())
    for slurm_state, rank_state in [("RUNNING", "loading"), ("FAILED", "silent")]:
        site.put_on_path("squeue", f"echo '41|{slurm_state}|None|n1|3:00|mine'")
        assert site.status()["ranks"][0]["state"] == rank_state


def test_the_scripts_refuse_arguments_and_the_wrong_place(site):
    assert "no arguments" in site.run("bash", script("automodel", "sbatch_starter.sh"), "num_nodes=1", expect=2).stderr
    assert "inside the shell" in site.run("bash", script("automodel", "infer_interactive.sh"), expect=2).stderr


def test_the_shell_under_apptainer(site, tmp_path):
    (site.folder / "nemo.sif").touch()
    site.put_on_path("apptainer", "exit 1")
    site.launch |= {"CONTAINER_IMAGE": "nemo.sif", "SINGLE_NODE_PARTITION": "one", "PARTITIONS": ["big"]}
    command = shlex.split(site.avlm("shell", "--dry-run", SLURM_ACCOUNTS="red green").stdout)
    runtime = command.index("apptainer")
    assert {"--account=red", "--partition=one", "--gpus=1"} <= set(command[:runtime])
    _, verb, gpus, binds, workdir, image = command[runtime : runtime + 6]
    assert (verb, gpus, workdir, image) == ("exec", "--nv", f"--pwd={site.folder}", str(site.folder / "nemo.sif"))
    assert f"{tmp_path}:{tmp_path}" in binds.removeprefix("--bind=").split(",")


def test_mounts_follow_links_and_avoid_names_that_a_list_cannot_hold(tmp_path):
    (tmp_path / "link").symlink_to("/data/real")
    paths = [tmp_path / "link", Path("/scratch/me/a,b/c"), Path("/scratch/me/d"), Path("/scratch/meg")]
    assert set(map(str, mounts_for(paths))) == {"/data/real", "/scratch/me", "/scratch/meg", f"{tmp_path}/link"}
    with pytest.raises(RefusedError, match="can't be mounted"):
        mounts_for([Path("/a:b")])
