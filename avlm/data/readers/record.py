"""What every reader yields."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from avlm.errors import RefusedError
from avlm.limits import MAX_ROW_CHARACTERS, MAX_ROWS_RATIO, SMALL_BYTES

TOO_LONG = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters"


class Record(NamedTuple):
    """One row of the file, as JSON and parsed."""

    line: int  # or its number in a sheet or a parquet file
    json: bytes
    fields: dict[str, Any]
    problem: str | None = None  # what the reader saw, and the fields can't show
    written: bytes = b""  # the file's own cells, if the reader changed them. A resume compares these

    @classmethod
    def of(cls, line: int, fields: dict[str, Any], problem: str | None = None) -> Self:
        return cls(line, to_json(fields), fields, problem)

    def asked_as(self, fields: dict[str, Any]) -> Self:
        return self._replace(json=to_json(fields), fields=fields, written=self.json)


def most_unpacked(path: Path) -> int:
    return max(SMALL_BYTES, MAX_ROWS_RATIO * path.stat().st_size)


def within_limits(records: Iterable[Record], path: Path) -> Iterator[Record]:
    """A packed file stores a long text once, however many cells hold it."""
    room = limit = most_unpacked(path)
    for record in records:
        if (room := room - len(record.json)) < 0:
            raise RefusedError(
                f"{path} unpacks to over {limit:,} bytes of rows, the limit for its size; save it as CSV"
            )
        yield record
