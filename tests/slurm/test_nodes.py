"""One replica over both nodes of a real Slurm."""

import json
import socket

import psutil
import pytest
import torch
from safetensors.torch import load_file

from avlm.runs.heartbeat import read_heartbeats
from avlm.runs.info import RunInfo
from tests.driver.conftest import write_job
from tests.driver.test_split import EP, NEW_TOKENS, TP, run
from tests.launch.listening import listening_under
from tests.slurm.cluster import wait_until

REPORT_LOGITS = """
from pathlib import Path
from tests.driver.test_split import report_to
report_to(Path(os.environ["REPORT_TO"]))
"""
NO_SUCH_INTERFACE = """
if os.environ["SLURMD_NODENAME"] == "n2":
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
"""


@pytest.fixture
def job(site, native):
    job = write_job(site.folder, native) | {"max_inference_samples": 5, "max_new_tokens": NEW_TOKENS}
    site.settings |= {"model_path": str(native), "max_inference_samples": 5, "max_new_tokens": NEW_TOKENS, TP: 2, EP: 2}
    return job


def begin_each_rank_with(site, code):
    program = f"import os, sys\nif 'avlm.launch.rank' in sys.orig_argv:\n    exec({code!r})\n"
    (site.folder.parent / "sitecustomize.py").write_text(program)
    site.launch["PYTHONPATH"] = f"{site.folder.parent}:${{PYTHONPATH}}"


def test_a_replica_over_both_nodes_gives_the_logits_of_one_rank(site, cluster, job, tmp_path):
    begin_each_rank_with(site, REPORT_LOGITS)
    (reports := tmp_path / "reports").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job_id = site.avlm("submit", MASTER_PORT=str(port), REPORT_TO=str(reports)).stdout.split()[-1]

    wait_until(lambda: len(read_heartbeats(site.run_dir)) == 2 or not cluster.live_jobs(), site.log)
    ranks = [psutil.Process(beat.pid) for beat in read_heartbeats(site.run_dir)]
    assert {rank.environ()["SLURMD_NODENAME"] for rank in ranks} == {"n1", "n2"}, site.log()
    assert {rank.environ()["GLOO_SOCKET_IFNAME"] for rank in ranks} == {"lo"}
    of_nodes = set().union(*(listening_under(rank.parent().parent()) for rank in ranks))
    assert of_nodes - set().union(*map(listening_under, ranks)) == {("127.0.0.1", port)}  # the ranks' own are gloo's

    expected, [(whole_bytes, _)] = run(job, tmp_path / "whole", ranks=1)
    wait_until(lambda: not cluster.live_jobs(), site.log)
    assert cluster.state(job_id) == "COMPLETED", site.log()
    logits = {step: load_file(reports / f"{step}.safetensors")["logits"] for step in expected}
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert RunInfo.read(site.run_dir).replica_size == 2
    assert all(json.loads((reports / f"rank{rank}.json").read_text())[0] < whole_bytes for rank in range(2))
    assert not list(site.run_dir.rglob("mark_*"))


def test_a_node_that_cannot_reach_its_replica_refuses_the_job_before_the_load(site, cluster, job):
    begin_each_rank_with(site, NO_SUCH_INTERFACE)
    said = " ".join(site.avlm("submit", "--wait", expect=2).stderr.split())
    assert "node n2: gloo can't reach the other ranks of the replica" in said
    assert "Set GLOO_SOCKET_IFNAME" in said

    status = site.status()
    assert (status["state"], "node n2" in status["cause"]) == ("refused", True)
    assert not (site.run_dir / "run_info.json").exists()
    assert [word for word in ("restarted", "requeueing", "Traceback") if word in site.log()] == []
