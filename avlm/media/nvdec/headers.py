"""Reads the few fields of H.264's headers that tell whether two decoders must agree. Sections are the standard's."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from avlm.media.nvdec import require

_BASELINE, _MAIN, _HIGH = 66, 77, 100
_ANY_ASPECT_RATIO = 255


class Bits:
    """A header's bits, read from the first on."""

    def __init__(self, data: bytes) -> None:
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    def take(self, count: int = 1) -> int:
        self._left -= count
        require(self._left >= 0, "a header is cut short")
        taken, self._value = divmod(self._value, 1 << self._left)
        return taken

    def number(self) -> int:
        """An Exp-Golomb code."""
        return self.take(2 * (self._left - self._value.bit_length()) + 1) - 1

    def skip_numbers(self, count: int) -> None:
        for _ in range(count):
            self.number()


def payload(unit: bytes) -> bytes:
    """Without the unit's first byte, and those that keep it from looking like a start code."""
    return unit[1:].replace(b"\0\0\3", b"\0\0")


class Sequence(NamedTuple):
    """Of a sequence parameter set (7.3.2.1.1)."""

    frame_number_bits: int
    bits_before_structure: int | None  # in a picture's timing message; None if that tells no structure

    @classmethod
    def read(cls, unit: bytes) -> Self:
        bits = Bits(payload(unit))
        profile = bits.take(24) >> 16
        require(profile in (_BASELINE, _MAIN, _HIGH), "its profile is none of Baseline, Main and High")
        bits.number()
        if profile == _HIGH:
            chroma_and_depths = (bits.number(), bits.number(), bits.number())
            require(chroma_and_depths == (1, 0, 0) and not bits.take(), "it is not plain 8-bit 4:2:0")
            if bits.take():
                _skip_scaling_lists(bits)
        frame_number_bits = bits.number() + 4
        if (order_type := bits.number()) == 0:
            bits.number()
        elif order_type == 1:
            bits.take()
            bits.skip_numbers(2)
            bits.skip_numbers(bits.number())
        bits.number()  # of references
        bits.take()  # whether frame numbers may have gaps
        bits.skip_numbers(2)  # the size
        require(bits.take(), "it is interlaced")
        bits.take()
        if bits.take():
            bits.skip_numbers(4)  # the cropping
        return cls(frame_number_bits, _bits_before_structure(bits) if bits.take() else None)

    def read_slice(self, unit: bytes) -> tuple[int, int]:
        """Its first macroblock and its frame number (7.3.3)."""
        bits = Bits(payload(unit[:16]))
        first_macroblock, kind, _ = bits.number(), bits.number(), bits.number()
        require(kind < 10 and kind % 5 < 3, "a slice is none of P, B and I")
        return first_macroblock, bits.take(self.frame_number_bits)

    def is_shown_whole(self, timing: bytes) -> bool:
        """FFmpeg converts a picture to RGB field by field if this message (D.1.3) says that it has fields."""
        if self.bits_before_structure is None:
            return True
        bits = Bits(timing)
        bits.take(self.bits_before_structure)
        return bits.take(4) == 0 and not (bits.take() and bits.take(2) == 1)


def messages(unit: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind and content of each in an SEI unit (7.3.2.3)."""
    data, place = payload(unit), 0
    while place < len(data) - 1:
        kind, place = _sum_of_bytes(data, place)
        size, place = _sum_of_bytes(data, place)
        require(place + size <= len(data), "a header is cut short")
        yield kind, data[place : place + size]
        place += size


def _sum_of_bytes(data: bytes, start: int) -> tuple[int, int]:
    end = start + 1
    while data[end - 1 : end] == b"\xff":
        end += 1
    return sum(data[start:end]), end


def _skip_scaling_lists(bits: Bits) -> None:
    for size in (16,) * 6 + (64,) * 2:
        scale = 8
        for _ in range(size * bits.take()):
            code = bits.number()
            scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
            if not scale:
                break


def _bits_before_structure(bits: Bits) -> int | None:
    """From the video usability information (E.1.1)."""
    if bits.take() and bits.take(8) == _ANY_ASPECT_RATIO:
        bits.take(32)
    if bits.take():  # overscan
        bits.take()
    if bits.take() and bits.take(5) & 1:  # range, and colours
        bits.take(24)
    if bits.take():  # where chroma lies
        bits.skip_numbers(2)
    if bits.take():  # the rate
        bits.take(65)
    delay_bits = 0
    for _ in range(2):  # two models of the decoder's buffer (E.1.2)
        if bits.take():
            schedules = bits.number() + 1
            bits.take(8)
            for _ in range(schedules):
                bits.skip_numbers(2)
                bits.take()
            _, removal, output, _ = (bits.take(5) + 1 for _ in range(4))
            delay_bits = removal + output
    if delay_bits:
        bits.take()
    return delay_bits if bits.take() else None
