"""A parquet file's rows.

pyarrow takes as much memory as the index of a million rows does, and never gives it back. So it runs in a process of
its own, which has ended before the first row is indexed. A damaged file or a bomb then costs only that process.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import from_json

from avlm.config.environment import variables
from avlm.data.readers.record import Record, most_unpacked
from avlm.errors import RefusedError
from avlm.limits import MAX_PARQUET_MEMORY, MAX_ROW_CHARACTERS

_PROGRAM = Path(__file__).with_name("parquet_to_jsonl.py")


def read_parquet(path: Path) -> Iterator[Record]:
    limits = MAX_ROW_CHARACTERS, most_unpacked(path), MAX_PARQUET_MEMORY
    with tempfile.TemporaryFile() as rows:
        done = subprocess.run(
            [sys.executable, "-P", _PROGRAM, path, *map(str, limits)],
            stdin=subprocess.DEVNULL,
            stdout=rows,
            stderr=subprocess.PIPE,
            env={**variables, "ARROW_DEFAULT_MEMORY_POOL": "system"},  # its own pool keeps what was freed
        )
        if done.returncode:
            causes = done.stderr.decode(errors="replace").strip().splitlines()
            raise RefusedError(f"can't read {path} as parquet: {causes[-1] if causes else 'its reader crashed'}")
        rows.seek(0)
        for number, line in enumerate(rows, 1):
            yield Record(number, line, from_json(line, cache_strings="keys"))
