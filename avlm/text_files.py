"""Opens text files as editors and shells on any system save them."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from avlm.errors import RefusedError

_UNDECODABLE = re.compile("[\udc80-\udcff]")  # as `surrogateescape` marks a byte


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """UTF-8, or UTF-16 or UTF-32 if it starts so, gzipped or not. A file that can't be read is refused by name."""
    try:
        try:
            with _decoded(path, "strict") as text:
                yield text
        except UnicodeError as error:
            line = _first_undecodable_line(path) if getattr(error, "encoding", None) == "utf-8" else None
            where = f"{path}, line {line}" if line else path
            how = ', which Excel calls "CSV UTF-8", or as xlsx' if ".csv" in path.name.lower() else ""
            raise RefusedError(f"{where}: not UTF-8 text; save the file as UTF-8{how}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RefusedError(f"{path} is a damaged gzip file: {error}") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise RefusedError(f"can't read {path}: {error.strerror}") from None


@contextmanager
def _decoded(path: Path, errors: str) -> Iterator[IO[str]]:
    with path.open("rb") as raw:
        stream: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
        with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors) as text:
            yield text


def _first_undecodable_line(path: Path) -> int | None:
    if not path.is_file():  # a pipe can't be read again
        return None
    line = 1
    with _decoded(path, "surrogateescape") as text:
        while piece := text.read(1 << 20):
            if found := _UNDECODABLE.search(piece):
                return line + piece.count("\n", 0, found.start())
            line += piece.count("\n")
    return None
