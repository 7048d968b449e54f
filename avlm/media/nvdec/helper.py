"""The process that decodes on the GPU. Its lanes are threads, which share one CUDA context, as each costs memory."""

import contextlib
import os
import socket
import sys
import threading

from avlm.errors import describe
from avlm.media.nvdec.decoder import Decoder
from avlm.media.nvdec.driver import Gpu
from avlm.media.nvdec.frames import read_clip_with
from avlm.media.worker import receive, send
from avlm.processes import end_with_parent

SWITCH_SECONDS = 0.0005  # a lane needs the interpreter for a moment at each picture, and its engine waits meanwhile


def main() -> None:
    """The first message is None, or why the GPU can't be used."""
    number, *descriptors, parent = map(int, sys.argv[1:])
    end_with_parent(parent)
    sys.setswitchinterval(SWITCH_SECONDS)
    connections = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    with contextlib.suppress(ConnectionError):
        try:
            gpu = Gpu(number)
        except Exception as error:
            send(connections[0], describe(error))
            return
        send(connections[0], None)
        for connection in connections:
            threading.Thread(target=_serve, args=(gpu, connection)).start()


def _serve(gpu: Gpu, connection: socket.socket) -> None:
    """Answers with the clip, or with why it is left to the CPU."""
    try:
        decoder = Decoder(gpu)
        while True:
            path, options = receive(connection)
            try:
                send(connection, read_clip_with(decoder, path, options))
            except Exception as error:
                send(connection, describe(error).removeprefix(f"{path}: "))
    finally:
        os._exit(1)  # the parent hung up, or sees this and starts afresh


if __name__ == "__main__":
    main()
