"""The tiny Omni model, answering under a real Slurm."""

import contextlib
import json
import shlex
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from avlm.launch.slurm.libraries import take_snapshot
from avlm.runs.heartbeat import read_heartbeats
from avlm.runs.info import RunInfo
from avlm.runs.status import read_status
from avlm.runs.sweep import SweepInfo
from tests.launch.site import finish, script
from tests.slurm.cluster import wait_until
from tests.support.inputs import hf_row, read_rows, write_clip, write_rows
from tests.support.steps import save_steps

ROWS = 9
# Keeps a run from ending: opening a clip blocks for as long as a .hold file lies beside it.
SLOW_DISK = """
import os, sys, time

def hold(event, arguments):
    deadline = time.monotonic() + 300
    while event == "open" and str(arguments[0]).endswith(".mp4") and os.path.exists(f"{arguments[0]}.hold"):
        assert time.monotonic() < deadline
        time.sleep(0.1)

if "avlm.media.worker" in sys.orig_argv:
    sys.addaudithook(hold)
"""


@pytest.fixture
def site(site, native):
    for seed in range(5):
        write_clip(site.folder / f"{seed}.mp4", frames=10, seed=seed)
    write_rows(
        site.data, [hf_row(f"{row // 2}.mp4", f"Question {row}?", id=row, evaluation_type="mcq") for row in range(ROWS)]
    )
    site.settings |= {"model_path": str(native), "max_new_tokens": 4}
    return site


def rank_on_second_node(run_dir):
    processes = [psutil.Process(beat.pid) for beat in read_heartbeats(run_dir)]
    return next(process for process in processes if process.environ()["SLURMD_NODENAME"] == "n2")


def test_two_nodes_outlast_a_broken_checkout_a_taken_port_a_killed_rank_and_a_time_limit(site, cluster):
    (site.folder.parent / "sitecustomize.py").write_text(SLOW_DISK)
    site.launch["PYTHONPATH"] = f"{site.folder.parent}:${{PYTHONPATH}}"
    checkout = site.folder.parent / "checkout"
    take_snapshot(checkout)
    hold = site.folder / "4.mp4.hold"
    hold.touch()

    def log_that_has_not_ended():
        assert cluster.live_jobs(), site.log()
        return site.log()

    def wait_for_attempt(number):
        def is_held():
            log_that_has_not_ended()
            run = read_status(site.run_dir)
            return (run.state, run.attempts, run.answered, len(run.ranks)) == ("running", number, ROWS - 1, 2)

        wait_until(is_held, site.log)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        job_id = site.avlm("submit", "--score", MASTER_PORT=port, PYTHONPATH=str(checkout)).stdout.split()[-1]
        for file in checkout.rglob("*.py"):
            file.write_text("raise SystemExit('a pull that must not reach the job')")
        site.config.write_text("an edit that must not reach the job")
        wait_for_attempt(1)
    assert "is taken" in site.log()
    running = site.status()
    assert (running["state"], running["left"]) == ("running", 1)
    assert [(job["job_id"], job["state"], job["nodes"]) for job in running["slurm_jobs"]] == [
        (job_id, "RUNNING", "n[1-2]")
    ]

    first_ranks = {beat.pid for beat in read_heartbeats(site.run_dir)}
    rank = rank_on_second_node(site.run_dir)
    for process in [rank, *rank.children()]:  # this Slurm has no cgroups, and would wait for an orphan's output
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for_attempt(2)
    assert first_ranks.isdisjoint(beat.pid for beat in read_heartbeats(site.run_dir))

    cluster.run("scancel", "--batch", "--signal=USR1", job_id)
    wait_until(lambda: "requeueing" in log_that_has_not_ended(), site.log)
    assert RunInfo.read(site.run_dir).attempts[-1].outcome == "stopped"
    hold.unlink()
    wait_until(lambda: not cluster.live_jobs(), site.log)

    assert cluster.state(job_id) == "COMPLETED", site.log()
    records = read_rows(site.run_dir / "predictions.jsonl")
    assert [(record["id"], record["inference_status"]) for record in records] == [(n, "success") for n in range(ROWS)]
    journalled = [row["index"] for path in (site.run_dir / "rank_results").iterdir() for row in read_rows(path)]
    assert sorted(journalled) == list(range(ROWS))
    attempts = RunInfo.read(site.run_dir).attempts
    assert [(attempt.ranks, attempt.rows_done_before) for attempt in attempts] == [(2, 0), (2, 8), (2, 8)]
    assert "Traceback" not in site.log()
    assert "must not reach" not in site.log()
    assert site.log().count("running avlm score") == 1  # by one node, and not before the requeue
    assert json.loads((site.run_dir / "mcq/mcq_results.json").read_text())["total_mcq_questions"] == ROWS
    assert "Frames are shown for 5 of 5 clips" in (site.run_dir / "report.html").read_text()
    assert f"job {job_id} COMPLETED on n[1-2], exit status 0" in site.avlm("status", site.run_dir).stdout


def test_a_sweep_on_two_nodes_is_requeued_and_compared(site, cluster):
    (site.folder.parent / "sitecustomize.py").write_text(SLOW_DISK)
    site.launch["PYTHONPATH"] = f"{site.folder.parent}:${{PYTHONPATH}}"
    steps = save_steps(site.folder / "ckpt", [9, 19])
    write_rows(site.folder / "unseen.jsonl", [hf_row(clip, "?", evaluation_type="mcq") for clip in ("5.mp4", "6.mp4")])
    for clip in ("5.mp4", "6.mp4"):
        write_clip(site.folder / clip, frames=10)
    (hold := site.folder / "6.mp4.hold").touch()
    varied = ["adapter_path=ckpt/epoch_*", "data_path=rows.jsonl", "data_path=unseen.jsonl"]
    assert (
        "gone.jsonl"
        in site.avlm("submit", *(f"--vary={v}" for v in [*varied, "data_path=gone.jsonl"]), expect=2).stderr
    )
    job_id = site.avlm("submit", "--score", *(f"--vary={value}" for value in varied)).stdout.split()[-1]

    def is_held():
        assert cluster.live_jobs(), site.log()
        return read_status(site.run_dir).answered > 2 * ROWS

    wait_until(is_held, site.log)
    assert site.status()["state"] == "running"
    cluster.run("scancel", "--batch", "--signal=USR1", job_id)
    wait_until(lambda: "requeueing" in site.log() or not cluster.live_jobs(), site.log)
    hold.unlink()
    wait_until(lambda: not cluster.live_jobs(), site.log)

    assert cluster.state(job_id) == "COMPLETED", site.log()
    attempts = SweepInfo.find(site.run_dir).attempts
    assert [(attempt.ranks, attempt.outcome) for attempt in attempts] == [(2, "stopped"), (2, "finished")]
    cells = {f"{step.name},{name}": rows for step in steps for name, rows in (("rows", ROWS), ("unseen", 2))}
    assert {cell["name"]: cell["answered"] for cell in site.status()["cells"]} == cells
    for name, rows in cells.items():
        journals = (site.run_dir / name / "rank_results").iterdir()
        assert sorted(row["index"] for path in journals for row in read_rows(path)) == list(range(rows))
    assert len((site.run_dir / "scores.csv").read_text().splitlines()) == 1 + len(cells)
    assert "Traceback" not in site.log()


def test_a_smoke_test_in_an_interactive_shell(site):
    session, infer, other = (
        f"bash {shlex.quote(str(script(backend, name)))}"
        for backend, name in [
            ("megatron-bridge", "launch_interactive_session.sh"),
            ("megatron-bridge", "infer_interactive.sh"),
            ("automodel", "infer_interactive.sh"),
        ]
    )
    terminal = site.start("script", "-qec", session, "/dev/null", stdin=subprocess.PIPE)
    terminal.stdin.write(f"{other}; MAX_INFERENCE_SAMPLES=3 {infer} && [ -t 0 ] && avlm --help && exit 7; exit 1\n")
    terminal.stdin.flush()
    shown = terminal.stdout.read()
    finish(terminal, expect=7)

    assert "the shell was opened for megatron_bridge" in shown
    assert [record["inference_status"] for record in read_rows(site.run_dir / "predictions.jsonl")] == ["success"] * 3
    assert [job["job_id"] for job in site.status()["slurm_jobs"]] == [read_heartbeats(site.run_dir)[0].slurm_job_id]
    assert not list(Path(site.launch["CACHE_DIR"]).glob(".shell-*"))
