"""A program that prints a parquet file's rows as JSONL. It runs by its path, and imports nothing of avlm.

Usage: parquet_to_jsonl.py FILE MAX_ROW_CHARACTERS MAX_BYTES MAX_MEMORY. Its last line on stderr tells why it failed.

pyarrow holds about 2 MB for each column that it is reading. So the columns are read one by one into a scratch file,
and joined from there.
"""

import json
import resource
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 16  # or a row group's whole column is read at once


def main(path: str, max_row: int, max_bytes: int, max_memory: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (max_memory if hard < 0 else min(max_memory, hard), hard))
    with open(path, "rb") as file, tempfile.TemporaryFile() as scratch:  # noqa: PTH123
        reader, columns = _open(file, max_bytes), []
        leaves = defaultdict(list)  # a column of objects is stored as several
        for number, (name, *_) in enumerate(reader.column_paths):
            leaves[name].append(number)
        for name, numbers in leaves.items():
            start, key = scratch.tell(), _encode(name)
            for cells in _batches(reader, numbers):
                texts = [f"{key}:{_encode(cell)}" for cell in cells]
                _require_short(max(map(len, texts)), max_row)
                scratch.write("\t".join(texts).encode() + b"\n")  # JSON escapes both
                _require_small(scratch.tell(), max_bytes)
            columns.append(_read_back(scratch, start, scratch.tell()))
        for members in zip(*columns, strict=True):
            row = b"{%s}\n" % b",".join(members)
            _require_short(len(row) if row.isascii() else len(row.decode()), max_row)
            sys.stdout.buffer.write(row)


def _open(file: IO[bytes], max_bytes: int) -> Any:
    sys.modules["numpy"] = None  # type: ignore[assignment] # pyarrow does without, in 11 MB less
    # pyarrow.parquet has this class too, but loads the clients of four remote file systems, in 19 MB.
    from pyarrow._parquet import ParquetReader

    reader = ParquetReader()
    reader.open(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    names = reader.schema_arrow.names
    if len(set(names)) < len(names):
        sys.exit(f"it has two columns named {max(names, key=names.count)}; rename one")
    groups = map(reader.metadata.row_group, range(reader.num_row_groups))
    _require_small(sum(group.total_byte_size for group in groups), max_bytes)
    _require_small(reader.metadata.num_rows * len(_encode(dict.fromkeys(names, 0))), max_bytes)  # the keys alone
    return reader


def _batches(reader: Any, leaves: list[int]) -> Iterator[list[Any]]:
    for batch in reader.iter_batches(_BATCH_ROWS, range(reader.num_row_groups), leaves, use_threads=False):
        if cells := batch.column(0).to_pylist():
            is_float32 = str(batch.column(0).type) == "float"
            # Widened, 12.3 would be 12.300000190734863, and a stretch could lose its first frame.
            yield [cell and float(f"{cell:.7g}") for cell in cells] if is_float32 else cells


def _read_back(scratch: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    while start < end:
        scratch.seek(start)
        start += len(line := scratch.readline())
        yield from line[:-1].split(b"\t")


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()  # older writers don't mark their texts
        except UnicodeDecodeError:
            return {"bytes": len(value)}
    return float(value) if isinstance(value, Decimal) else str(value)


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


def _require_short(characters: int, limit: int) -> None:
    if characters > limit:
        sys.exit(f"a row may have at most {limit:,} characters")


def _require_small(size: int, limit: int) -> None:
    if size > limit:
        sys.exit(f"it unpacks to over {limit:,} bytes of rows, the limit for its size; save it as CSV or JSONL")


if __name__ == "__main__":
    try:
        main(sys.argv[1], *map(int, sys.argv[2:]))
    except MemoryError:
        sys.exit(f"{_BATCH_ROWS} of its rows take over {int(sys.argv[4]):,} bytes of memory, which is the limit")
