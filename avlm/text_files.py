"""Opens text files as editors and shells on any system save them."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from avlm.errors import RefusedError


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """UTF-8 unless a byte-order mark says UTF-16, gzipped or not. A file that can't be read is refused by name."""
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            is_utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            with io.TextIOWrapper(stream, encoding="utf-16" if is_utf16 else "utf-8-sig") as text:
                yield text
    except UnicodeError as error:
        raise RefusedError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RefusedError(f"{path} is a damaged gzip file: {error}") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise RefusedError(f"can't read {path}: {error.strerror}") from None
