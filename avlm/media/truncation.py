"""Finds files that end before their own headers say. FFmpeg would read most of them as shorter clips."""

import os
import struct
from typing import BinaryIO

from avlm.errors import RowError

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_TRANSPORT_PACKETS = ((188, 0), (192, 4))  # the length, and where the sync byte lies in it


def require_whole(file: BinaryIO) -> None:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(1024)
    if start[4:8] == b"ftyp":
        needed = _mp4_size(file, size)
    elif start[:4] == _MATROSKA:
        segment = _element_end(start, 0)
        needed = _element_end(start, segment) if start[segment : segment + 4] == _SEGMENT else 0
    elif start[:4] == b"RIFF" and start[4:8] != b"\xff" * 4:  # all ones where it was written to a pipe
        needed = 8 + int.from_bytes(start[4:8], "little")
    else:
        needed = _transport_stream_size(start, size)
    if needed > size:
        raise RowError(f"the file is truncated: it has {size:,} bytes of at least {needed:,}")


def _mp4_size(file: BinaryIO, size: int) -> int:
    """Only boxes that hold the clip count, since cameras append data of their own."""
    place, kinds = 0, set()
    while place + 16 <= size:
        file.seek(place)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length or size - place
        if kind in (b"mdat", b"moov", b"moof") and place + length > size:
            return place + length
        if kind == b"sidx" and (end := place + length + _indexed_bytes(file, place)) > size:
            return end
        kinds.add(kind)
        if length < 8:
            return 0
        place += length
    if not kinds & {b"moov", b"meta"}:
        raise RowError("the file is truncated, or its recording was never finished: it has no index (moov atom)")
    return 0


def _indexed_bytes(file: BinaryIO, place: int) -> int:
    """What a segment index says that follows it."""
    file.seek(place + 8)
    header = struct.Struct(">11x8xQ2xH" if file.read(1) == b"\1" else ">11x4xI2xH")
    if len(fields := file.read(header.size)) < header.size:
        return 0
    gap, count = header.unpack(fields)
    entries = file.read(12 * count)
    return gap + sum(int.from_bytes(entries[at : at + 4]) & 0x7FFF_FFFF for at in range(0, len(entries), 12))


def _element_end(data: bytes, place: int) -> int:
    """For an element with an id of four bytes; 0 if its size is left open, as in a live recording."""
    place += 4
    if place >= len(data) or not data[place]:
        return 0
    width = 9 - data[place].bit_length()
    all_ones = (1 << 7 * width) - 1
    length = int.from_bytes(data[place : place + width]) & all_ones
    return 0 if length == all_ones else place + width + length


def _transport_stream_size(start: bytes, size: int) -> int:
    for length, sync in _TRANSPORT_PACKETS:
        if start[sync::length][:4] == b"GGGG":
            return -(-size // length) * length
    return 0
