"""Where a job listens, and what a node says when it can't reach the first."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from avlm.errors import RefusedError
from avlm.launch.slurm import meeting
from avlm.launch.slurm.meeting import interface_to_listen_on, meet
from avlm.launch.torchrun import run_ranks
from avlm.runs.job import JobSpec
from tests.driver.conftest import job  # noqa: F401
from tests.launch.listening import listening_under
from tests.support.inputs import make_spec


def test_one_node_listens_on_loopback_whatever_its_address(tmp_path):
    before = listening_under(psutil.Process())
    with meet(tmp_path / "port", "127.0.0.2", 0, node=0, nodes=1) as rendezvous:
        assert listening_under(psutil.Process()) - before == {("127.0.0.1", rendezvous.port)}


def test_a_local_run_has_one_port_on_loopback(job):  # noqa: F811
    before, seen, has_ended = listening_under(psutil.Process()), set(), threading.Event()

    def watch():
        while not has_ended.wait(0.3):
            seen.update(listening_under(psutil.Process()) - before)

    threading.Thread(target=watch).start()
    try:
        assert run_ranks(JobSpec.of(make_spec(**job, max_inference_samples=1)), 1).rows == 1
    finally:
        has_ended.set()
    assert [address for address, _ in seen] == ["127.0.0.1"]


@pytest.mark.parametrize(
    "address, here, interface",
    [("127.0.0.1", "127.0.0.1", "127.0.0.1"), ("localhost", "127.0.0.1", "127.0.0.1"), ("node1", "127.0.1.1", None)],
)
def test_a_name_that_means_loopback_only_here_is_not_listened_on_alone(monkeypatch, address, here, interface):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *more, **options: resolve(here, *more, **options))
    assert interface_to_listen_on(address) == interface


def test_such_a_first_node_learns_its_address_from_the_second(tmp_path, monkeypatch):
    monkeypatch.setattr(meeting, "interface_to_listen_on", lambda _: None)
    monkeypatch.setattr(meeting, "_listen", lambda *_: socket.create_server(("127.0.0.1", 0)))

    def own_address(node):
        with meet(tmp_path / "port", "localhost", 0, node, nodes=2) as rendezvous:
            return rendezvous.own_address

    with ThreadPoolExecutor() as nodes:
        assert list(nodes.map(own_address, range(2))) == ["127.0.0.1"] * 2


def test_a_node_that_cannot_reach_the_first_refuses_with_the_mend(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "n2")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        (tmp_path / "port").write_text("{} {}".format(*deaf.getsockname()))
        refused = pytest.raises(
            RefusedError, match=r"node n2: can't reach the first node .* MASTER_ADDR .* MASTER_PORT"
        )
        with refused, meet(tmp_path / "port", "127.0.0.1", 0, node=1, nodes=2):
            pass
