"""A decode worker's process: reads clips until its parent hangs up."""

import contextlib
import signal
import socket
import sys

from avlm.errors import RowError
from avlm.media import wire
from avlm.media.reader import read_clip

ORPHAN_GRACE_SECONDS = 10


def serve(connection: socket.socket) -> None:
    while True:
        path, options, timeout = wire.receive(connection)
        # The parent enforces the deadline. This ends a hung decoder whose parent was killed.
        signal.alarm(int(timeout) + ORPHAN_GRACE_SECONDS)
        try:
            wire.send(connection, read_clip(path, options))
        except RowError as error:
            wire.send(connection, error)
        signal.alarm(0)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
