"""Turns a clip's H.264 packets into pictures for NVDEC, and declines any that two decoders might treat differently.

The standard fixes every pixel of a sound stream, and none of a damaged one. NVDEC reports damage within a picture.
What it may pass over in silence is looked for here: broken framing, wiped bytes and lost pictures.
"""

import re
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import av

from avlm.media.nvdec import require
from avlm.media.nvdec.headers import Sequence, messages

_SLICE, _IDR_SLICE, _SEI, _SEQUENCE_SET, _PICTURE_SET = 1, 5, 6, 7, 8  # kinds of unit
_IDLE_KINDS = (9, 10, 11, 12)  # delimiters and filler
_TIMING, _RECOVERY_POINT, _FILM_GRAIN = 1, 6, 19  # kinds of message
_START_CODE = b"\0\0\1"
_IN_NO_UNIT = re.compile(b"\0\0[\0-\2]")


class Picture(NamedTuple):
    data: bytes  # its units, with start codes
    time: int
    period: int  # each IDR picture begins one, and the count of display order with it
    is_wanted: bool
    is_leading: bool  # shown before its run's key frame, so it may refer to what was not decoded


class Bitstream:
    """One clip's."""

    def __init__(self, extradata: bytes) -> None:
        has_lengths = extradata.startswith(b"\1")  # as in mp4 and Matroska
        self._length_bytes = (extradata[4] & 3) + 1 if has_lengths else 0
        self._sequence_set = b""
        self._picture_sets: dict[bytes, None] = {}  # the latest last, as it may replace an earlier one
        self._read_headers(_units_of_record(extradata) if has_lengths else self._split(extradata))
        require(self._sequence_set, "it has no sequence header")

    def pictures(self, run: Iterable[av.Packet], wanted: Container[int]) -> Iterator[Picture]:
        """Those that are wanted, by their times, and those that others refer to."""
        key_time, next_number, period, lacks_sets = None, None, 0, True
        for packet in run:
            time, units = packet.pts, self._split(bytes(packet))
            assert time is not None
            require(not packet.is_corrupt, "a packet is marked as damaged")
            require(not packet.has_sidedata("new_extradata"), "its format changes midway")
            is_entry = self._read_headers(units)
            lacks_sets |= any(_kind(unit) in (_SEQUENCE_SET, _PICTURE_SET) for unit in units)
            slices = [unit for unit in units if _kind(unit) in (_SLICE, _IDR_SLICE)]
            number, is_idr, is_reference = self._read_slices(slices)
            if key_time is None:
                require(is_idr or is_entry, "a key frame promises no exact pictures after it")
                key_time, next_number = time, number
            require(number == (0 if is_idr else next_number), "a picture is missing")
            next_number = (number + is_reference) % (1 << self._sequence.frame_number_bits)
            period += is_idr
            if is_reference or time in wanted:
                require(not any(map(_IN_NO_UNIT.search, slices)), "a picture has wiped bytes")
                sets = [self._sequence_set, *self._picture_sets] if lacks_sets else []
                data = (b"\0" + _START_CODE).join([b"", *sets, *(u for u in units if _kind(u) == _SEI), *slices])
                lacks_sets = False
                yield Picture(data, time, period, time in wanted, time < key_time and not period)

    def _split(self, data: bytes) -> list[bytes]:
        if self._length_bytes:
            units, place = [], 0
            while place < len(data):
                unit, place = _counted_unit(data, place, self._length_bytes)
                units.append(unit)
        else:
            before, *units = (unit.rstrip(b"\0") for unit in data.split(_START_CODE))
            require(not before, "its framing is broken")
        require(all(unit and unit[0] < 0x80 for unit in units), "its framing is broken")
        return units

    def _read_headers(self, units: list[bytes]) -> bool:
        """Whether they promise exact pictures at once to a decoder that begins here."""
        is_entry = False
        for unit in units:
            if (kind := _kind(unit)) == _SEQUENCE_SET:
                # It holds the size and the colour tags, which every frame takes from the first.
                require(self._sequence_set in (b"", unit), "its format changes midway")
                self._sequence_set, self._sequence = unit, Sequence.read(unit)
            elif kind == _PICTURE_SET:
                self._picture_sets.pop(unit, None)
                self._picture_sets[unit] = None
            elif kind == _SEI:
                for topic, content in messages(unit):
                    require(topic != _FILM_GRAIN, "it has film grain, which only FFmpeg adds")
                    require(topic != _TIMING or self._sequence.is_shown_whole(content), "it is shown as fields")
                    is_entry |= topic == _RECOVERY_POINT and content >= b"\xc0"  # after no frames, and exact
            else:
                require(kind in (_SLICE, _IDR_SLICE, *_IDLE_KINDS), "it has units of an unusual kind")
        return is_entry

    def _read_slices(self, slices: list[bytes]) -> tuple[int, bool, bool]:
        """The picture's frame number, whether it is an IDR picture, and whether others may refer to it."""
        starts, traits = [], set()
        for unit in slices:
            start, number = self._sequence.read_slice(unit)
            starts.append(start)
            traits.add((number, _kind(unit) == _IDR_SLICE, unit[0] >= 0x20))
        require(len(traits) == 1 and starts == sorted({0, *starts}), "a packet is not one whole picture")
        return traits.pop()


def _kind(unit: bytes) -> int:
    return unit[0] & 0x1F


def _counted_unit(data: bytes, place: int, length_bytes: int) -> tuple[bytes, int]:
    start = place + length_bytes
    end = start + int.from_bytes(data[place:start])
    require(start < end <= len(data), "its framing is broken")
    return data[start:end], end


def _units_of_record(record: bytes) -> list[bytes]:
    """The sequence sets of an avcC record, and then its picture sets."""
    units, place = [], 5
    for mask in (0x1F, 0xFF):
        count, place = record[place] & mask, place + 1
        for _ in range(count):
            unit, place = _counted_unit(record, place, 2)
            units.append(unit)
    return units
