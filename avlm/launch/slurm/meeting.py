"""How a job's nodes find each other. The first opens a port and only then names it, so none can be taken."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from avlm.console import warn
from avlm.errors import RunError
from avlm.launch.slurm.job_folder import has_appeared
from avlm.launch.torchrun import JOIN_SECONDS, Rendezvous
from avlm.runs.files import publish_text
from avlm.runs.heartbeat import comes_within

LEAVE_SECONDS = 60


@contextmanager
def meet(port_file: Path, address: str, preferred_port: int, node: int, nodes: int) -> Iterator[Rendezvous]:
    """`address` is node 0's. It keeps torchrun's store up until the other nodes have left."""
    if node == 0:
        store = _host(preferred_port)
        publish_text(port_file, str(store.port))
        own_address = address
    else:
        port = _wait_for_port(port_file)
        own_address = _address_towards(address, port)
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=JOIN_SECONDS))
    yield Rendezvous(nodes, address, store.port, is_host=False, own_address=own_address)
    store.set(f"avlm/left/{node}", "")
    if node == 0:
        with suppress(dist.DistError):
            store.wait([f"avlm/left/{other}" for other in range(nodes)], timedelta(seconds=LEAVE_SECONDS))


def _host(port: int) -> dist.TCPStore:
    try:
        return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)  # it listens everywhere
    except dist.DistNetworkError:
        if not port:
            raise
    warn(f"MASTER_PORT {port} is taken, so the nodes meet on a free port")
    return _host(0)


def _wait_for_port(port_file: Path) -> int:
    if not comes_within(JOIN_SECONDS, lambda: has_appeared(port_file)):
        raise RunError(f"the first node never wrote {port_file}; is LOGS_DIR on a file system that all share?")
    return int(port_file.read_text())


def _address_towards(address: str, port: int) -> str:
    """This node's address on the network that reaches the first. Its host name need not resolve there."""
    try:
        with socket.create_connection((address, port), timeout=60) as connection:
            return connection.getsockname()[0]
    except OSError as error:
        problem = f"can't reach the first node at {address}:{port} ({error})"
        raise RunError(f"{problem}; check MASTER_ADDR and MASTER_PORT") from None
