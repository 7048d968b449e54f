"""Small pictures of clips. They are decoded in worker processes, so a bad clip can't hang or crash the report."""

import base64
import io
import time
from functools import partial
from typing import Any

from PIL import Image

from avlm.errors import RowError
from avlm.evals.report.views import FrameSet, FramesToShow
from avlm.media.clip import Frames, MediaOptions
from avlm.media.pool import DecodePool, map_clips
from avlm.processes import usable_cores

SIZE = (320, 240)
MAX_WORKERS = 8
MINUTES_IN_ALL = 5  # a dead mount would make every clip wait for its timeout


def draw_strips(views: list[FrameSet], timeout: float) -> list[dict[str, Any]]:
    """For each view, either its `frames` as pairs of index and picture, or an `error`."""
    draw = partial(_draw, deadline=time.monotonic() + 60 * MINUTES_IN_ALL)
    strips = map_clips("drawing frames", draw, views, min(usable_cores(), MAX_WORKERS), timeout)
    return [{"error": str(strip)} if isinstance(strip, RowError) else strip for strip in strips]


def _draw(pool: DecodePool, view: FrameSet, deadline: float) -> dict[str, Any]:
    path = view.medium.path
    if time.monotonic() > deadline:
        raise RowError(f"{path}: not reached in the {MINUTES_IN_ALL} minutes that a report spends on clips")
    options = MediaOptions(FramesToShow(seen=view.indices), view.decoder, square=view.square)
    clip = pool.read(path, options.showing(view.medium))
    frames = [(index, _picture(frame)) for index, frame in zip(clip.frame_indices, clip.frames, strict=True)]
    return {"frames": frames, "seen": view.indices and len(view.indices), "isImage": view.medium.kind == "image"}


def _picture(frame: Frames) -> str:
    image, encoded = Image.fromarray(frame), io.BytesIO()
    image.thumbnail(SIZE)
    image.save(encoded, "WEBP", quality=60, method=2)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
