"""The process that decodes on the GPU. Its decoders are threads, which share one CUDA context, as each costs memory.

All else about a clip happens in its lane's own process, so that no decoder waits for the interpreter's lock.
"""

import contextlib
import os
import socket
import sys
import threading
from functools import partial

from avlm.errors import describe
from avlm.media.nvdec.decoder import Decoder
from avlm.media.nvdec.driver import Gpu
from avlm.media.nvdec.frames import read_clip_with
from avlm.media.nvdec.relay import decode_through, serve_run
from avlm.media.worker import receive, send
from avlm.processes import end_with_parent


def main() -> None:
    """The first message is None, or why the GPU can't be used."""
    number, *descriptors, parent = map(int, sys.argv[1:])
    end_with_parent(parent)
    connections = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    relays: list[socket.socket] = []
    for connection in connections:  # before CUDA starts, which no fork survives
        relays.append(_fork_lane(connection, inherited=[*connections, *relays]))
    with contextlib.suppress(ConnectionError):
        try:
            gpu = Gpu(number)
        except Exception as error:
            send(connections[0], describe(error))
            return
        send(connections[0], None)
        for connection, relay in zip(connections, relays, strict=True):
            connection.close()
            threading.Thread(target=_serve_runs, args=(gpu, relay)).start()


def _fork_lane(connection: socket.socket, inherited: list[socket.socket]) -> socket.socket:
    """Gives this process's end of the lane's relay."""
    helper, (ours, theirs) = os.getpid(), socket.socketpair()
    if os.fork():
        theirs.close()
        return ours
    try:
        end_with_parent(helper)
        for other in {ours, *inherited} - {connection}:  # or nobody would notice when their owners end
            other.close()
        while True:
            _serve_clip(connection, theirs)
    finally:
        os._exit(1)


def _serve_clip(connection: socket.socket, relay: socket.socket) -> None:
    """Answers with the clip, or with why it is left to the CPU."""
    path, options = receive(connection)
    try:
        send(connection, read_clip_with(partial(decode_through, relay), path, options))
    except Exception as error:
        send(connection, describe(error).removeprefix(f"{path}: "))


def _serve_runs(gpu: Gpu, relay: socket.socket) -> None:
    try:
        decoder = Decoder(gpu)
        while True:
            serve_run(relay, decoder)
    finally:
        os._exit(1)  # the parent hung up, or sees this and starts afresh


if __name__ == "__main__":
    main()
