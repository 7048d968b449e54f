"""Where each tensor lies in a safetensors file. The library checks a header but doesn't tell its offsets."""

import json
import operator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from avlm.errors import RefusedError


class HeaderEntry(NamedTuple):
    """A tensor as a safetensors header describes it."""

    dtype: str
    shape: tuple[int, ...]
    span: range  # of bytes in the file
    offsets: tuple[int, ...] | None  # in the whole tensor, if this is one rank's slice


def read_header(path: Path) -> dict[str, HeaderEntry]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        sharding = json.loads((header.pop("__metadata__", None) or {}).get("DCP_SHARDING_INFO", "{}"))
        return {
            name: HeaderEntry(
                entry["dtype"],
                tuple(entry["shape"]),
                range(*(start + offset for offset in entry["data_offsets"])),
                tuple(map(operator.index, sharding[name]["saved_offsets"])) if name in sharding else None,
            )
            for name, entry in header.items()
        }
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise RefusedError(f"{path} is damaged or half written: {error}") from None
