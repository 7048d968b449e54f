"""Small pictures of clips. They are decoded in worker processes, so a bad clip can't hang or crash the report."""

import base64
import io
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from PIL import Image

from avlm.errors import RowError
from avlm.evals.report.views import FrameSet, FramesToShow
from avlm.media.clip import Frames, MediaOptions
from avlm.media.pool import DecodePool
from avlm.processes import usable_cores
from avlm.progress import Progress

SIZE = (320, 240)
MAX_WORKERS = 8
MINUTES_IN_ALL = 5  # a dead mount would make every clip wait for its timeout


def draw_strips(views: list[FrameSet], timeout: float) -> list[dict[str, Any]]:
    """For each view, either its `frames` as pairs of index and picture, or an `error`."""
    if not views:
        return []
    deadline = time.monotonic() + 60 * MINUTES_IN_ALL
    workers, strips = min(len(views), usable_cores(), MAX_WORKERS), []
    with (
        ThreadPoolExecutor(workers) as threads,
        closing(DecodePool(workers, timeout)) as pool,
        Progress("drawing frames", len(views), "clips") as progress,
    ):
        for strip in threads.map(lambda view: _draw(pool, view, deadline), views):
            strips.append(strip)
            progress.advance()
    return strips


def _draw(pool: DecodePool, view: FrameSet, deadline: float) -> dict[str, Any]:
    if time.monotonic() > deadline:
        return {"error": f"{view.path}: not reached in the {MINUTES_IN_ALL} minutes that a report spends on clips"}
    try:
        clip = pool.read(view.path, MediaOptions(FramesToShow(seen=view.indices), view.decoder, square=view.square))
    except RowError as error:
        return {"error": str(error)}
    frames = [(index, _picture(frame)) for index, frame in zip(clip.frame_indices, clip.frames, strict=True)]
    return {"frames": frames, "seen": view.indices and len(view.indices)}


def _picture(frame: Frames) -> str:
    image, encoded = Image.fromarray(frame), io.BytesIO()
    image.thumbnail(SIZE)
    image.save(encoded, "WEBP", quality=60, method=2)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
