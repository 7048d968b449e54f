"""Reads a pickle as data: whatever class or function it names becomes a record of what it was given."""

import pickle
from functools import cache
from typing import Any, BinaryIO

MAX_VALUE_BYTES = 64 << 20  # of one string, or one of the frames that a pickle is written in


class Record:
    """The class's name is that of the global that it stands for."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> "Record":
        return Record(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _discard(self, *_: Any) -> None:
        """The items of a container of an unknown class."""

    __setitem__ = append = extend = add = _discard


@cache
def _record_class(name: str) -> type[Record]:
    return type(name, (Record,), {})


class _BoundedFile:
    """A file that sets no memory aside for a length that damage made up."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        if size > MAX_VALUE_BYTES:
            raise pickle.UnpicklingError(f"it claims a value of {size:,} bytes")
        return self._file.read(size)

    def readline(self) -> bytes:
        return self._file.readline(MAX_VALUE_BYTES)


class _Unpickler(pickle._Unpickler):
    """The one in Python. The one in C sizes its memo by the largest index that it meets, which may be billions."""

    # A bytearray would be allocated before it is read, so it is read as bytes, which are stored alike.
    dispatch = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        return dict if (module, name) == ("collections", "OrderedDict") else _record_class(name)

    def persistent_load(self, reference: Any) -> Any:
        return reference


def load(file: BinaryIO) -> Any:
    return _Unpickler(_BoundedFile(file)).load()
