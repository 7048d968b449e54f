"""Lets a lane's process use a decoder in the helper's: coded pictures go there, and the wanted frames come back.

The decoder leads. It sends a frame, asks for more pictures, or ends the run with None or with why it declined.
"""

import socket
from collections.abc import Iterable, Iterator
from itertools import islice

from avlm.media.nvdec import DeclinedError
from avlm.media.nvdec.bitstream import Picture
from avlm.media.nvdec.decoder import Decoder, Keep
from avlm.media.worker import receive, send

PICTURES_AT_ONCE = 32  # a run may be a whole match
_MORE = True


def decode_through(connection: socket.socket, pictures: Iterable[Picture], size: tuple[int, int], keep: Keep) -> None:
    """As `Decoder.decode`."""
    try:
        fault = _hear_out(connection, iter(pictures), size, keep)
    except BaseException:
        connection.close()  # it may be out of step, and would give this clip's frames to the next
        raise
    if fault:
        raise fault


def _hear_out(
    connection: socket.socket, pictures: Iterator[Picture], size: tuple[int, int], keep: Keep
) -> Exception | None:
    """Follows a run to its end, also after a fault on this side."""
    fault = None
    send(connection, size)
    while not isinstance(message := receive(connection), str | None):
        batch = []
        try:
            if message is _MORE and not fault:
                batch = list(islice(pictures, PICTURES_AT_ONCE))
            elif not fault:
                keep(*message)
        except Exception as error:
            fault = error
        if message is _MORE:
            send(connection, batch)
    return fault or (None if message is None else DeclinedError(message))


def serve_run(connection: socket.socket, decoder: Decoder) -> None:
    """After an error from this, the connection is of no more use."""

    def pictures() -> Iterator[Picture]:
        while True:
            send(connection, _MORE)
            if not (batch := receive(connection)):
                return
            yield from batch

    size = receive(connection)
    try:
        decoder.decode(pictures(), size, lambda *frame: send(connection, frame))
    except DeclinedError as error:
        send(connection, str(error))
    else:
        send(connection, None)
