"""How a job's nodes find each other. The first opens a port and only then names it, so none can be taken."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import torch.distributed as dist

from avlm.config.environment import node_name
from avlm.console import warn
from avlm.errors import RefusedError, RunError
from avlm.launch.torchrun import JOIN_SECONDS, LOOPBACK, Rendezvous, serve_store
from avlm.runs.files import publish_text, writing_to
from avlm.runs.heartbeat import comes_within
from avlm.runs.nfs import has_appeared

CONNECT_SECONDS = 60
LEAVE_SECONDS = 60


@contextmanager
def meet(port_file: Path, address: str, preferred_port: int, node: int, nodes: int) -> Iterator[Rendezvous]:
    """`address` is node 0's. It keeps the store, for torchrun and the ranks alike, until the other nodes have left."""
    if node == 0:
        interface = interface_to_listen_on(address) if nodes > 1 else LOOPBACK
        own_address = address = interface or address
        listener = _listen(interface, preferred_port)
        port = listener.getsockname()[1]
        _address_towards(address, port)  # the store would try a wrong address for minutes
        store = serve_store(listener, address)
        with writing_to(port_file, "LOGS_DIR"):
            publish_text(port_file, f"{address} {port}")
        if not interface:
            own_address = _address_towards_second_node(store, port)
    else:
        address, port = _wait_for_first_node(port_file)
        own_address = _address_towards(address, port)
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=JOIN_SECONDS))
        store.set(f"avlm/address/{node}", own_address)
    yield Rendezvous(address, port, nodes, own_address)
    store.set(f"avlm/left/{node}", "")
    if node == 0:
        with suppress(dist.DistError):
            store.wait([f"avlm/left/{other}" for other in range(nodes)], timedelta(seconds=LEAVE_SECONDS))


def interface_to_listen_on(address: str) -> str | None:
    """The number of this node's address. None if it can't tell where the others arrive, and must listen everywhere."""
    try:
        family, *_, (number, *_) = min(socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM))  # IPv4 first
        with socket.socket(family) as trial:
            trial.bind((number, 0))
    except OSError:  # as behind NAT
        return None
    # Many hosts give their own name a loopback address, which is not what the name means to the others.
    is_only_here = ip_address(number).is_loopback and address not in (number, "localhost")
    return None if is_only_here else str(number)


def _listen(interface: str | None, port: int) -> socket.socket:
    everywhere_in_both = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere_in_both or ":" in (interface or "") else socket.AF_INET
    try:
        return socket.create_server(
            (interface or "", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=everywhere_in_both
        )
    except OSError as error:
        if not port or error.errno != errno.EADDRINUSE:
            raise RefusedError(
                f"node {node_name()}: can't listen on port {port} ({error}); check MASTER_PORT"
            ) from None
    warn(f"MASTER_PORT {port} is taken, so the nodes meet on a free port")
    return _listen(interface, 0)


def _wait_for_first_node(port_file: Path) -> tuple[str, int]:
    if not comes_within(JOIN_SECONDS, lambda: has_appeared(port_file)):
        raise RunError(f"the first node never wrote {port_file}; is LOGS_DIR on a file system that all share?")
    address, port = port_file.read_text().split()
    return address, int(port)


def _address_towards_second_node(store: dist.TCPStore, port: int) -> str:
    """For a first node whose own name doesn't tell on which of its interfaces the others arrive."""
    if not comes_within(JOIN_SECONDS, lambda: store.check(["avlm/address/1"])):
        raise RunError("the second node never came; its part of the log says why")
    second = store.get("avlm/address/1").decode()
    with socket.socket(socket.AF_INET6 if ":" in second else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((second, port))  # chooses a route, and sends nothing
        return route.getsockname()[0]


def _address_towards(address: str, port: int) -> str:
    """This node's address on the network that reaches the first. Its host name need not resolve there."""
    try:
        with socket.create_connection((address, port), timeout=CONNECT_SECONDS) as connection:
            return connection.getsockname()[0]
    except OSError as error:
        raise RefusedError(
            f"node {node_name()}: can't reach the first node at {address}:{port} ({error}); "
            "set MASTER_ADDR to its address on the nodes' network, or MASTER_PORT to a port that the firewall allows"
        ) from None
