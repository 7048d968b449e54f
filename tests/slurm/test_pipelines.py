"""Pipelines, suites and training's watcher under a real Slurm, from a linked checkout of the playbooks."""

import csv
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from avlm.runs.info import RunInfo
from avlm.runs.status import read_status
from tests.evals.folders import read_json
from tests.launch.site import finish
from tests.slurm.cluster import wait_until
from tests.slurm.test_real_runs import SLOW_DISK
from tests.support import tiny_omni
from tests.support.inputs import hf_row, read_rows, write_clip, write_rows
from tests.support.steps import save_steps
from tests.support.waiting import is_alive
from tests.workflow.conftest import judge, top  # noqa: F401
from tests.workflow.playbooks import PIPELINE, SUITE, WATCHER, training_metrics

# ruff: noqa: F811 (the fixtures above)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    model = tiny_omni.make_model()
    model.language_model.lm_head.weight.data[: len(tiny_omni.SPECIAL_TOKENS)] = 0  # or its answers are empty
    return tiny_omni.save_native(tmp_path_factory.mktemp("talker"), model)


@pytest.fixture
def site(site, talker):
    """Each clip has a question of each kind."""
    rows = []
    for seed in range(3):
        clip = write_clip(site.folder / f"{seed}.mp4", frames=10, seed=seed).name
        rows.append(hf_row(clip, "Who?\n(A) Ana\n(B) Bo", "(B) Bo", id=f"m{seed}", evaluation_type="mcq"))
        rows.append(hf_row(clip, f"What ends rally {seed}?", "A lob.", id=f"o{seed}", evaluation_type="open_ended"))
    write_rows(site.data, rows)
    site.settings |= {"model_path": str(talker), "max_new_tokens": 4}
    site.variables["INFERENCE_BACKEND"] = "automodel"
    del site.launch["LOGS_DIR"]
    return site


def started(output):
    """The pid, log and stop command of each pipeline."""
    found = re.findall(r"^Started pipeline\n  pid: +(\d+)\n  log: +(.+)\n  stop: (.+)", output, re.MULTILINE)
    return [(int(pid), Path(log), shlex.split(stop)) for pid, log, stop in found]


def processes_of(site):
    """All that have inherited this test's variables."""
    everyone = psutil.process_iter(["environ", "cmdline"])
    return [p.info["cmdline"] for p in everyone if (p.info["environ"] or {}).get("HOME") == site.variables["HOME"]]


def test_the_watcher_validates_two_checkpoints_at_once_with_trainings_variables_exported(site, top, cluster):
    steps = save_steps(site.folder / "ckpt", [99, 199])
    launch = site.launch | {"CONTAINER_IMAGE": "none", "CONTAINER_MOUNT_HOST": [], "PARTITIONS": ["batch"]}
    launch |= {"FEW_NODES_PARTITIONS": [], "SINGLE_NODE_PARTITION": "batch"}
    (top / "avlm/inference/automodel/slurm/launch_local.yaml").write_text(yaml.safe_dump(launch))
    del site.variables["CLUSTER_PARAMS"], site.variables["INFERENCE_BACKEND"]
    outputs, logs = top / "training/out", top / "training/logs"
    trainings = {
        "CONTAINER_IMAGE": "/training.sqsh", "CONTAINER_MOUNT_HOST": "/training", "PARTITIONS": "closed",
        "FEW_NODES_PARTITIONS": "closed", "SINGLE_NODE_PARTITION": "closed", "LOGS_DIR": logs, "HF_HOME": top / "hf",
        "TRITON_CACHE_DIR": top / "triton", "MODEL_NAME": "tennis_lora", "REPO_ROOT": top,
        "CHECKPOINT_DIR": steps[0].parent, "INFERENCE_VALIDATION_OUTPUT_DIR": outputs,
        "INFERENCE_VALIDATION_INFERENCE_CONFIG": site.config,
    }  # fmt: skip

    def all_logs():
        return "".join(path.read_text() for path in logs.rglob("*.*") if path.suffix in (".log", ".out"))

    watcher = site.start("bash", top / WATCHER, 99, 199, **{name: str(value) for name, value in trainings.items()})
    wait_until(lambda: len(cluster.live_jobs()) == 2 or watcher.poll(), all_logs)
    assert wait_until(lambda: watcher.poll() is not None) and watcher.returncode == 0, all_logs()
    finish(watcher)

    answers = []
    for step, name in zip(steps, ("step_100", "step_200"), strict=True):
        run, pipeline = outputs / "inference_outputs" / name, logs / "inference_validation/pipelines" / name
        assert training_metrics(run) == {"pct_correct": 0.0, "judged": 3, "pct_ge_6": 1.0}
        assert RunInfo.read(run).settings["adapter_path"] == str(step)
        assert (pipeline / "inference_dir").read_text() == f"{run}\n"
        job_id = (pipeline / "inference_logs/race_jobs.tsv").read_text().splitlines()[1].split()[1]
        assert (pipeline / "slurm_job_id").read_text() == f"{job_id}\n"
        assert (pipeline / "pipeline.log").read_text().endswith("] Pipeline complete\n")
        answers.append([row["prediction"] for row in read_rows(run / "predictions.jsonl")])
    assert answers[0] != answers[1]


def test_five_stages_outlast_a_missing_clip_a_requeue_and_a_failing_squeue(site, top, cluster, judge):
    (site.folder.parent / "sitecustomize.py").write_text(SLOW_DISK)
    site.launch["PYTHONPATH"] = f"{site.folder.parent}:${{PYTHONPATH}}"
    fails_at_times = 'echo >>"$0.calls"; [ $(($(wc -l <"$0.calls") % 3)) != 1 ] || { echo timed out >&2; exit 1; }'
    squeue = site.put_on_path("squeue", f'{fails_at_times}\nexec {shutil.which("squeue")} "$@"')
    sacct = site.put_on_path("sacct", 'touch "$0.called"; exit 1')
    (site.folder / "0.mp4").rename(site.folder / "lost.mp4")
    (hold := site.folder / "2.mp4.hold").touch()

    [(pid, log, _)] = started(site.run("bash", top / PIPELINE).stdout)
    assert (os.getsid(pid), (log.parent / "pipeline.pid").read_text()) == (pid, f"{pid}\n")
    assert log.parent.parent == top / "avlm/inference/logs"
    [job_id] = cluster.live_jobs()

    def while_alive(condition):
        assert wait_until(lambda: condition() or not is_alive(pid), log.read_text) and condition(), log.read_text()

    while_alive(lambda: read_status(site.run_dir).answered == 2)
    ranks = [psutil.Process(json.loads(path.read_text())["pid"]) for path in site.run_dir.glob("status/rank_*.json")]
    assert [rank.environ().get("CLIENT_API_KEY") for rank in ranks] == [None, None]
    cluster.run("scancel", "--batch", "--signal=USR1", job_id)
    while_alive(lambda: cluster.state(job_id) == "PENDING")
    hold.unlink()
    wait_until(lambda: not is_alive(pid), log.read_text)

    text = log.read_text()
    assert text.endswith("] Pipeline complete\n"), text
    assert "4 of 6 rows were answered, and 2 failed" in text
    assert "squeue failed: timed out; asking again" in text
    assert not Path(f"{sacct}.called").exists()
    assert [attempt.outcome for attempt in RunInfo.read(site.run_dir).attempts] == ["stopped", "finished"]
    assert read_json(site.run_dir / "mcq/mcq_results.json")["num_infer_failed"] == 1
    results = read_json(site.run_dir / "llm_judge/llm_judge_results.json")
    assert (results["num_success"], results["num_failed"]) == (2, 1)
    assert "Low scores" in (site.run_dir / "llm_judge/llm_judge_summary.html").read_text()

    squeue.unlink()
    asked = len(judge.calls)
    assert "no job is needed" in site.run("bash", top / PIPELINE, "--run", "again", RESUME="True").stdout
    assert (len(judge.calls), (top / "again/slurm_job_id").exists()) == (asked, False)
    refused = site.run("bash", top / PIPELINE, RESUME="1", MAX_INFERENCE_SAMPLES="4", expect=1)
    assert "can't resume" in refused.stderr

    (site.folder / "lost.mp4").rename(site.folder / "0.mp4")
    [(_, _, stop)] = started(site.run("bash", top / PIPELINE, RESUME="1", partition="closed").stdout)
    assert cluster.live_jobs()
    site.run(*stop)

    # A queued job will replace the folder's run, so a resume is of that job, and must not undo its cancelling.
    other = {"MAX_INFERENCE_SAMPLES": "4", "partition": "closed"}
    site.avlm("submit", **other)
    assert "which is still in the queue" in site.run("bash", top / PIPELINE, RESUME="1", expect=1).stderr
    [(pid, log, _)] = started(site.run("bash", top / PIPELINE, RESUME="1", PIPELINE_LOG_DIR="follower", **other).stdout)
    site.avlm("stop", site.run_dir)
    wait_until(lambda: not is_alive(pid), log.read_text)
    assert ("was cancelled in the queue" in log.read_text(), cluster.live_jobs()) == (True, [])


def test_stop_leaves_no_job_of_a_race_or_of_a_dead_pipeline_and_no_process(site, top, cluster):
    stand_in = shlex.join([sys.executable, str(Path(__file__).with_name("stand_in_node.py"))])
    site.launch["JOB_PYTHON"] = str(site.put_on_path("stand-in", f'exec {stand_in} "$@"'))
    site.variables["STAGES"] = "inference"

    def start(name, **variables):
        return started(site.run("bash", top / PIPELINE, PIPELINE_LOG_DIR=f"logs/{name}", **variables).stdout)[0]

    _, log, _ = start("race", INFERENCE_NAME="race", SLURM_ACCOUNTS="red green blue", partition="closed")
    assert len(cluster.live_jobs()) == 3
    site.run("bash", top / PIPELINE, "stop", "logs/race")
    assert (cluster.live_jobs(), processes_of(site)) == ([], [])
    assert "Pipeline stopped in stage inference" in log.read_text()

    pid, log, _ = start("killed")
    wait_until(lambda: len(list(log.parent.glob("inference_logs/job_*/start_0/seen_*"))) == 2, log.read_text)
    psutil.Process(pid).kill()
    wait_until(lambda: not is_alive(pid))
    [job_id] = cluster.live_jobs()
    _, log, stop = start("resumed", RESUME="1")
    wait_until(lambda: f"Following job {job_id}" in log.read_text(), log.read_text)
    assert cluster.live_jobs() == [job_id]
    site.run(*stop)
    assert (cluster.live_jobs(), processes_of(site)) == ([], [])


def test_a_suite_of_three_is_watched_compared_and_stopped_as_a_whole(site, top, cluster):
    steps = save_steps(site.folder / "ckpt", [9, 19])
    runs = [{"INFERENCE_NAME": "base"}, *({"INFERENCE_NAME": s.name, "ADAPTER_PATH": str(s)} for s in steps)]
    suite = {"suite_name": "spring", "num_nodes": 1, "STAGES": "inference mcq judge", "runs": runs}
    (top / "suite.yaml").write_text(yaml.safe_dump(suite))
    names, outputs = [run["INFERENCE_NAME"] for run in runs], top / "avlm/inference/outputs/suites/spring"

    printed = site.run("bash", top / SUITE, SUITE_CONFIG="suite.yaml").stdout
    assert re.findall(r"^Starting run \d/3: (.*)", printed, re.MULTILINE) == names
    watch, stop, compare = map(shlex.split, re.findall(r"^To [^:]+: +(.*)", printed, re.MULTILINE))
    pipelines = started(printed)
    assert [log.parents[1] for _, log, _ in pipelines] == [top / "avlm/inference/logs/suites/spring" / n for n in names]
    assert "running in stage inference, job " in site.run(*watch).stdout
    wait_until(lambda: not any(is_alive(pid) for pid, _, _ in pipelines))
    lines = [line.split(maxsplit=1) for line in site.run(*watch).stdout.splitlines()]
    assert lines == [[name, "complete, 6 of 6 rows answered"] for name in names]
    assert [RunInfo.read(outputs / name).settings["adapter_path"] for name in names] == [None, *map(str, steps)]
    site.run(*compare, "--max-clips=0")
    assert [
        line["run"] for line in csv.DictReader((outputs / "scores.csv").read_text("utf-8-sig").splitlines())
    ] == names

    site.run("bash", top / SUITE, SUITE_CONFIG="suite.yaml", partition="closed")
    assert len(cluster.live_jobs()) == 3
    site.run(*stop)
    assert (cluster.live_jobs(), processes_of(site)) == ([], [])
    assert site.run(*watch).stdout.count("stopped in stage inference") == 3
