"""Fingerprints of checkpoint files, by content, so that a copy matches and an overwritten file doesn't."""

import hashlib
import json
import os
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from avlm.checkpoints.locate import SMALL_FILES
from avlm.errors import RefusedError

WHOLE_FILE_BYTES = 256 << 20
SAMPLE_BYTES = 16 << 10


def fingerprint(folders: Iterable[Path], weight_files: Iterable[Path]) -> str:
    """Covers the weights and the folders' config, tokenizer and processor files."""
    small = {path for folder in folders for pattern in (*SMALL_FILES, "*.py") for path in folder.glob(pattern)}
    with ThreadPoolExecutor(16) as pool:
        digests = list(pool.map(_digest, sorted(path for path in small.union(weight_files) if path.is_file())))
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _digest(path: Path) -> bytes:
    """A large file is known by a sample of every tensor: training changes nearly all of a tensor, or none of it."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= WHOLE_FILE_BYTES:
                return hashlib.file_digest(file, "sha256").digest()
            if path.suffix == ".safetensors":
                (header_size,) = struct.unpack("<Q", file.read(8))
                header = file.read(min(header_size, WHOLE_FILE_BYTES))
                tensors = (entry for name, entry in json.loads(header).items() if name != "__metadata__")
                spans = sorted([8 + header_size + offset for offset in entry["data_offsets"]] for entry in tensors)
            else:
                header, spans = b"", [[start, start + (4 << 20)] for start in range(0, size, 4 << 20)]
            digest = hashlib.sha256(header + str(size).encode())
            for start, stop in spans:
                middle = max(start, (start + stop - SAMPLE_BYTES) // 2)
                digest.update(os.pread(file.fileno(), min(SAMPLE_BYTES, stop - start), middle))
            return digest.digest()
    except (OSError, ValueError, KeyError) as error:
        raise RefusedError(f"{path} is unreadable, damaged or half written: {error}") from None
