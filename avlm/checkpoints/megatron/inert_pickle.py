"""Reads a pickle as data: whatever class or function it names becomes a record of what it was given."""

import io
import pickle
from functools import cache
from typing import Any


class Record:
    """The class's name is that of the global that it stands for."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __new__(cls, *_: Any, **__: Any) -> "Record":
        return super().__new__(cls)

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


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        return dict if (module, name) == ("collections", "OrderedDict") else _record_class(name)

    def persistent_load(self, reference: Any) -> Any:
        return reference


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
