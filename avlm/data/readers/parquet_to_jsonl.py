"""A program that prints a parquet file's rows as JSONL. It runs by its path, and imports nothing of avlm.

Usage: parquet_to_jsonl.py FILE MAX_ROW_CHARACTERS MAX_BYTES MAX_MEMORY. Its last line on stderr tells why it failed.
"""

import json
import resource
import sys
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 16  # or a whole row group is read at once


def main(path: str, max_row: int, max_bytes: int, max_memory: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (max_memory if hard < 0 else min(max_memory, hard), hard))
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode
    written = 0
    for number, row in enumerate(_rows(path, max_bytes), 1):
        if len(text := encode(row)) > max_row:
            sys.exit(f"row {number}: a row may have at most {max_row:,} characters")
        if (written := written + sys.stdout.buffer.write(text.encode() + b"\n")) > max_bytes:
            sys.exit(_too_much(max_bytes))


def _rows(path: str, max_bytes: int) -> Iterator[dict[str, Any]]:
    sys.modules["numpy"] = None  # type: ignore[assignment] # pyarrow does without, in 11 MB less
    import pyarrow.parquet

    with open(path, "rb") as raw:  # noqa: PTH123 (given a name, pyarrow would take it for an address)
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        names = file.schema_arrow.names
        if len(set(names)) < len(names):
            sys.exit(f"it has two columns named {max(names, key=names.count)}; rename one")
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > max_bytes:
            sys.exit(_too_much(max_bytes))
        singles = [field.name for field in file.schema_arrow if field.type == pyarrow.float32()]
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            for row in batch.to_pylist():
                # Widened, 12.3 would be 12.300000190734863, and a stretch could lose its first frame.
                yield row | {name: float(f"{row[name]:.7g}") for name in singles if row[name] is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()  # older writers don't mark their texts
        except UnicodeDecodeError:
            return {"bytes": len(value)}
    return float(value) if isinstance(value, Decimal) else str(value)


def _too_much(max_bytes: int) -> str:
    return f"it unpacks to over {max_bytes:,} bytes of rows, the limit for its size; save it as CSV or JSONL"


if __name__ == "__main__":
    try:
        main(sys.argv[1], *map(int, sys.argv[2:]))
    except MemoryError:
        sys.exit(f"{_BATCH_ROWS} of its rows take over {int(sys.argv[4]):,} bytes of memory, which is the limit")
