"""A data file's plain records, whatever its format. A format's library is imported only when a file needs it."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from avlm.data.flat.normaliser import Normaliser
from avlm.data.jsonl import read_json_rows
from avlm.data.readers import benchmarks
from avlm.data.readers.delimited import read_delimited
from avlm.data.readers.each_clip import of_each_clip
from avlm.data.readers.parquet import read_parquet
from avlm.data.readers.record import Record, within_limits
from avlm.errors import RefusedError
from avlm.text_files import open_text

OnMalformed = Callable[[int, str], None] | None
_TABLE_NAME = re.compile(r"\.(csv|tsv|tab|txt)(\.gz)?\Z", re.IGNORECASE)
_JSON_START = re.compile(r"[\s\ufeff]*(\{|\[\s*[{\]])")
_ZIP, _PARQUET, _OLD_OFFICE = b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"


def read_records(normaliser: Normaliser, on_malformed: OnMalformed = None) -> Iterator[Record]:
    """Those of the normaliser's `data_path`."""
    data = normaliser.data
    if task_files := benchmarks.mvbench_files(data.data_path):
        for path in task_files:
            yield from benchmarks.as_mvbench(_read_json(path, on_malformed), path.stem, data)
    else:
        records = _read_file(data.data_path, normaliser, on_malformed)
        yield from of_each_clip(benchmarks.as_video_mme(records, data), normaliser)


def _read_file(path: Path, normaliser: Normaliser, on_malformed: OnMalformed) -> Iterator[Record]:
    magic = _first_bytes(path)
    if magic == _PARQUET:
        return read_parquet(path)
    if magic == _ZIP:
        from avlm.data.readers.workbook import read_workbook

        return within_limits(read_workbook(path, normaliser), path)
    if magic == _OLD_OFFICE:
        raise RefusedError(f"{path} is an old .xls workbook, or has a password; save it as .xlsx or CSV without one")
    if magic and _TABLE_NAME.search(path.name):
        with open_text(path) as file:
            is_json = _JSON_START.match(file.read(1 << 16))
        if not is_json:
            return read_delimited(path, normaliser)
    return _read_json(path, on_malformed)


def _read_json(path: Path, on_malformed: OnMalformed) -> Iterator[Record]:
    for line, text, fields, has_lone_surrogate in read_json_rows(path, on_malformed):
        problem = (
            "the row holds half of a character (a lone surrogate, such as \\ud83d)" if has_lone_surrogate else None
        )
        yield Record(line, text, fields, problem)


def _first_bytes(path: Path) -> bytes:
    """None of a pipe, which can be read only once, nor of a file whose fault the JSON reader will name."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4)
    except OSError:
        pass
    return b""
