"""What an interactive shell gets from a real Slurm, whose nodes have 16 CPUs, 64,000 MB and two GPUs."""

import subprocess
import sys

import pytest

from avlm.runs.info import RunInfo
from tests.launch.site import finish
from tests.support.inputs import read_rows, write_clip


def type_into_shell(site, commands, **variables):
    shell = site.start(sys.executable, "-m", "avlm", "shell", stdin=subprocess.PIPE, **variables)
    shell.stdin.write(f"{commands}\n")
    return finish(shell)


@pytest.mark.parametrize(
    ("variables", "cpus", "memory", "megabytes"),
    [
        ({"GPUS_PER_NODE": "1"}, 7, "28800M", 28800),
        ({"GPUS_PER_NODE": "2", "SLURM_MEM": "9G"}, 14, "9G", 9216),
        ({"GPUS_PER_NODE": "1", "use_exclusive": "1"}, 14, "all", 0),
    ],
)
def test_a_shell_gets_the_share_that_goes_with_its_gpus(site, variables, cpus, memory, megabytes):
    commands = 'echo "$SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE"; squeue --noheader --jobs="$SLURM_JOB_ID" --format=%m'
    shown = type_into_shell(site, commands, **variables)
    assert shown.stdout.split() == [str(cpus), str(megabytes), memory.replace("all", "0")]
    assert f"CPUs: {cpus}, memory: {memory}. GPUS_PER_NODE, CPUS_PER_NODE and SLURM_MEM change that" in shown.stderr


def test_a_second_launch_file_reaches_a_run_and_its_libraries_in_a_smaller_shell(site, native):
    cached, commit = site.folder.parent / "hub/models--us--tiny", "a" * 40
    for name in ("refs", "snapshots"):
        (cached / name).mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    (cached / "snapshots" / commit).symlink_to(native)
    write_clip(site.folder / "clip.mp4", frames=10)
    site.settings["max_new_tokens"] = 2
    site.launch |= {"INFERENCE_NAME": "first", "MODEL_PATH": "/first", "HF_HUB_CACHE": "/first", "NPROC_PER_NODE": 8}
    second = f"GPUS_PER_NODE: 8\nINFERENCE_NAME: second\nMODEL_PATH: us/tiny\nHF_HUB_CACHE: {cached.parent}\n"
    (site.folder / "second.yaml").write_text(second)

    type_into_shell(site, "INFERENCE_NAME=typed avlm run --cluster-params second.yaml")
    assert RunInfo.read(site.run_dir.with_name("typed")).attempts[0].ranks == 1
    assert read_rows(site.run_dir.with_name("typed") / "predictions.jsonl")[0]["inference_status"] == "success"
