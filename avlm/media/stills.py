"""A still image as a clip of one frame."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from avlm.errors import RowError
from avlm.limits import MAX_FRAME_PIXELS
from avlm.media.clip import UNKNOWN_FPS, Clip, require_frames_fit

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")  # for some others, Pillow would start a program


def is_still(path: str) -> bool:
    return Path(path).suffix.lower() in _SUFFIXES


def read_still(path: str) -> Clip:
    try:
        image = Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError:
        raise RowError(f"its content is unsupported: it is none of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RowError(f"the image has more than the limit of {MAX_FRAME_PIXELS:,} pixels") from None
    with image:
        require_frames_fit(1, image.height, image.width)
        if getattr(image, "is_animated", False) and image.format != "MPO":  # a photo with its preview or depth map
            raise RowError("the image holds several pictures; convert it to a video")
        if image.mode == "F":
            raise RowError("the image has floating-point pixels, whose range is unknown; save it with 8 or 16 bits")
        upright = ImageOps.exif_transpose(image) or image
        if upright.mode.startswith("I"):  # Pillow would clip 16 bits to white
            upright = Image.fromarray((np.asarray(upright) >> 8).clip(0, 255).astype(np.uint8))
        return Clip(np.array(upright.convert("RGB"))[None], [0], UNKNOWN_FPS)
