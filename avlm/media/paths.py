"""Finds clips on disk. Imports no decoder, so a login node can use it."""

import os
import re
import stat
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from avlm.errors import RowError
from avlm.media.truncation import require_whole

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
Kind = Literal["video", "image", "sound"]


class MediaRef(NamedTuple):
    """A medium that a row shows. Rows with equal ones share its decoding, encoding and prefill."""

    path: str
    kind: Kind = "video"  # a video may also be a still, a folder of frames, or a list of them
    start: float | None = None  # of a stretch, in seconds
    end: float | None = None
    frames: tuple[str, ...] = ()  # a list of stills, of which `path` is the first
    frame_rate: float | None = None  # at which a list or folder of frames was taken
    fps: float | None = None  # these two are the row's own, and beat the run's
    max_frames: int | None = None


Media = tuple[MediaRef, ...]  # all that a row shows, in order


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def as_spelt_on_disk(path: str) -> str:
    """macOS writes an accent as a character of its own, and most editors don't."""
    if path.isascii() or os.path.lexists(path):
        return path
    folder, name = os.path.split(path)
    folder = as_spelt_on_disk(folder) if folder != path else folder
    for spelling in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
        if os.path.lexists(Path(folder, spelling)):
            return str(Path(folder, spelling))
    return path


def require_clip_file(path: Path) -> None:
    """Fails a file for what can be told without a decoder."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise RowError("not a regular file")
    with path.open("rb") as file:
        start = file.read(32)
        if not start:
            raise RowError("the file is empty")
        if start.startswith(b"version https://git-lfs"):
            raise RowError("this is a Git LFS pointer, not the clip; run `git lfs pull`")
        require_whole(file)


def file_sizes(paths: Sequence[str | None]) -> list[int | None]:
    """None where there is no file. Threads hide a network file system's latency."""

    def size(path: str | None) -> int | None:
        try:
            return os.stat(path).st_size if path else None  # noqa: PTH116
        except (OSError, ValueError):
            return None

    batches = [paths[start : start + 64] for start in range(0, len(paths), 64)]
    with ThreadPoolExecutor(16) as pool:
        return [found for sizes in pool.map(lambda batch: list(map(size, batch)), batches) for found in sizes]
