"""Objects between a decode worker and its parent, over a private socket pair.

Frames travel beside the pickle, each array in a single system call that holds no interpreter lock. Shared memory would
save a copy, but containers often give /dev/shm only 64 MB.
"""

import pickle
import socket
import struct
from typing import Any

import numpy as np

_SIZE = struct.Struct("q")


def send(connection: socket.socket, message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    connection.sendall(_SIZE.pack(1 + len(buffers)))
    for part in (memoryview(body), *(buffer.raw() for buffer in buffers)):
        connection.sendall(_SIZE.pack(part.nbytes))
        connection.sendall(part)


def receive(connection: socket.socket) -> Any:
    """Raises EOFError if the other side is gone."""
    body, *buffers = [_read(connection, _read_size(connection)) for _ in range(_read_size(connection))]
    return pickle.loads(body, buffers=buffers)


def _read_size(connection: socket.socket) -> int:
    return _SIZE.unpack(_read(connection, _SIZE.size))[0]


def _read(connection: socket.socket, size: int) -> memoryview:
    whole = np.empty(size, dtype=np.uint8).data
    rest = whole
    while len(rest):
        count = connection.recv_into(rest, len(rest), socket.MSG_WAITALL)
        if not count:
            raise EOFError
        rest = rest[count:]
    return whole
