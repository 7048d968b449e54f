"""Starts a process that decodes, and asks it for a clip."""

import os
import selectors
import socket
import subprocess
import sys
from contextlib import ExitStack
from typing import Any

from avlm.media.worker import receive, send
from avlm.processes import child_environment


def start_child(
    module: str, *arguments: str, connections: int = 1
) -> tuple[subprocess.Popen[bytes], list[socket.socket]]:
    """After the arguments, it is given its end of each connection, and then this process's id."""
    pairs = [socket.socketpair() for _ in range(connections)]
    with ExitStack() as held:
        theirs = [held.enter_context(end).fileno() for _, end in pairs]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments, *map(str, theirs), str(os.getpid())],
            pass_fds=theirs,
            stdin=subprocess.DEVNULL,
            env=child_environment(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"),
            process_group=0,  # Ctrl-C is the parent's to handle. A session would get a share of the cores to itself
        )
    return process, [ours for ours, _ in pairs]


def ask(connection: socket.socket, request: object, timeout: float) -> Any:
    send(connection, request)
    with selectors.PollSelector() as selector:  # epoll would sleep on when another thread closes the socket
        selector.register(connection, selectors.EVENT_READ)
        if not selector.select(timeout):
            raise TimeoutError
    return receive(connection)
