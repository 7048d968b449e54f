"""A decode worker's process, which reads clips until its parent hangs up, and the socket pair between the two.

Frames travel beside the pickle, each array in a single system call that holds no interpreter lock. Shared memory would
save a copy, but containers often give /dev/shm only 64 MB.
"""

import contextlib
import pickle
import socket
import struct
import sys
from typing import Any

import numpy as np

from avlm.errors import RowError
from avlm.media import reader  # noqa: F401 (so that the decoders load while the model does)
from avlm.processes import end_with_parent

_HEADER = struct.Struct("qq")  # the pickle's bytes, and the number of arrays


def serve(connection: socket.socket) -> None:
    while True:
        read, path, options = receive(connection)
        try:
            send(connection, read(path, options))
        except RowError as error:
            send(connection, error)


def send(connection: socket.socket, message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    sizes = struct.pack(f"{len(buffers)}q", *(buffer.raw().nbytes for buffer in buffers))
    connection.sendall(_HEADER.pack(len(body), len(buffers)) + body + sizes)
    for buffer in buffers:
        connection.sendall(buffer.raw())


def receive(connection: socket.socket) -> Any:
    """Raises EOFError if the other side is gone."""
    length, arrays = _HEADER.unpack(_read(connection, _HEADER.size))
    body = _read(connection, length + 8 * arrays)
    sizes = struct.unpack_from(f"{arrays}q", body, length)
    return pickle.loads(body[:length], buffers=[_read(connection, size) for size in sizes])


def _read(connection: socket.socket, size: int) -> memoryview:
    whole = np.empty(size, dtype=np.uint8).data
    rest = whole
    while len(rest):
        count = connection.recv_into(rest, len(rest), socket.MSG_WAITALL)
        if not count:
            raise EOFError
        rest = rest[count:]
    return whole


if __name__ == "__main__":
    end_with_parent(int(sys.argv[2]))  # a hung decoder would never notice that its parent was killed
    with contextlib.suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
