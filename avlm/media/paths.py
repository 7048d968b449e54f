"""Finds clips on disk. Imports no decoder, so a login node can use it."""

import os
import re
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from avlm.errors import RowError
from avlm.media.truncation import require_whole

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
STILL_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
_WHOLE, _DECIMAL = re.compile(r"(\d+)"), re.compile(r"(\d+(?:\.\d+)?)")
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

    @property
    def is_stretch(self) -> bool:
        return self.start is not None or self.end is not None


Media = tuple[MediaRef, ...]  # all that a row shows, in order


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_still(path: str) -> bool:
    return Path(path).suffix.lower() in STILL_SUFFIXES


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


def require_medium_file(medium: MediaRef) -> None:
    """As `require_clip_file`, for a medium of any kind."""
    if not frame_files(medium):
        require_clip_file(Path(as_spelt_on_disk(medium.path)))


def frame_files(medium: MediaRef) -> list[str]:
    """The stills of a list or folder of frames, in order. Any other medium has none."""
    if medium.frames:
        files = list(map(as_spelt_on_disk, medium.frames))
        for file in files:
            with naming_frame(file):
                require_clip_file(Path(file))
        return files
    folder = Path(as_spelt_on_disk(medium.path))
    return _frames_in(folder) if medium.kind == "video" and folder.is_dir() else []


@contextmanager
def naming_frame(file: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RowError) as error:
        raise RowError(f"its frame {file}: {getattr(error, 'strerror', None) or error}") from None


def _frames_in(folder: Path) -> list[str]:
    files = [file for file in folder.iterdir() if is_still(file.name) and not file.name.startswith(".")]
    if not files:
        raise RowError(f"it is a folder, and holds no frames ({', '.join(STILL_SUFFIXES)})")
    files.sort(key=_natural_place)
    for first, second in pairwise(files):
        if _natural_place(first) == _natural_place(second):
            raise RowError(f"its frames {first.name} and {second.name} have one place in the order; remove one")
        if _natural_place(first, _DECIMAL) > _natural_place(second, _DECIMAL):  # 1.5 and 1.25 may be times, or counts
            raise RowError(f"its frames {first.name} and {second.name} could come in either order; give them as a list")
    return list(map(str, files))


def _natural_place(file: Path, number: re.Pattern[str] = _WHOLE) -> list[str | Decimal]:
    """Frame 2 comes before frame 10."""
    return [Decimal(part) if place % 2 else part for place, part in enumerate(number.split(file.stem.casefold()))]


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
