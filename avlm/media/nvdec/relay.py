"""Lets a lane's process use a decoder in the helper's: coded pictures go there, and the wanted frames come back.

The decoder leads. It sends a frame, asks for more pictures, or ends the run with None or with why it declined.
"""

import socket
from collections.abc import Iterable, Iterator
from itertools import islice

from avlm.errors import describe
from avlm.media.nvdec import DeclinedError
from avlm.media.nvdec.bitstream import Picture
from avlm.media.nvdec.decoder import Decoder, Keep
from avlm.media.worker import receive, send

PICTURES_AT_ONCE = 32  # a run may be a whole match
_MORE = True


def decode_through(connection: socket.socket, pictures: Iterable[Picture], size: tuple[int, int], keep: Keep) -> None:
    """As `Decoder.decode`. After a fault on this side, the run is still heard out, so that the next starts in step."""
    pictures, fault = iter(pictures), None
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
    if fault or message is not None:
        raise fault or DeclinedError(message)


def serve_run(connection: socket.socket, decoder: Decoder) -> None:
    def pictures() -> Iterator[Picture]:
        while True:
            send(connection, _MORE)
            if not (batch := receive(connection)):
                return
            yield from batch

    size = receive(connection)
    try:
        decoder.decode(pictures(), size, lambda *frame: send(connection, frame))
    except Exception as error:
        send(connection, describe(error))
    else:
        send(connection, None)
