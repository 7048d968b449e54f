"""A decode worker's process: reads clips until its parent hangs up."""

import contextlib
import socket
import sys

from avlm.errors import RowError
from avlm.media import reader, wire  # noqa: F401 (so that the decoders load while the model does)
from avlm.processes import end_with_parent


def serve(connection: socket.socket) -> None:
    end_with_parent()  # a hung decoder would never notice that its parent was killed
    while True:
        read, path, options = wire.receive(connection)
        try:
            wire.send(connection, read(path, options))
        except RowError as error:
            wire.send(connection, error)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
