"""A still image as a clip of one frame, and a list of stills as a video."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from avlm.errors import RowError
from avlm.limits import MAX_FRAME_PIXELS
from avlm.media.clip import UNKNOWN_FPS, Clip, Frames, MediaOptions, require_frames_fit
from avlm.media.paths import naming_frame, require_clip_file
from avlm.media.stretch import Stretch
from avlm.media.timeline import Choice

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")  # for some others, Pillow would start a program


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


def choose_stills(files: list[str], options: MediaOptions) -> tuple[list[str], Choice]:
    """Those that are shown. If their rate is unknown, they are taken to be sampled already."""
    medium, rule = options.medium, options.frame_rule
    if (rate := medium.frame_rate) is None:
        if medium.is_stretch:
            raise RowError("a stretch of frames needs the rate at which they were taken; give sample_fps")
        rate, rule = rule.fps or options.rule.fps or UNKNOWN_FPS, replace(rule, fps=0)
    elif medium.is_stretch:
        stretch = Stretch.of(medium)
        if len(files) / rate <= stretch.must_pass:
            raise stretch.outside("video", len(files) / rate)
        if not (files := files[stretch.among(len(files), rate)]):
            raise stretch.empty()
    indices = rule.indices(len(files), rate)
    return [files[index] for index in indices], Choice(indices, float(rate), None)


def read_stills(files: list[str]) -> Frames:
    """All take the size of the first, like the frames of a video whose size changes."""
    first = _read_frame(files[0])
    height, width, _ = first.shape
    require_frames_fit(len(files), height, width)
    frames = np.empty((len(files), *first.shape), np.uint8)
    frames[0] = first
    for place, file in enumerate(files[1:], 1):
        frames[place] = np.asarray(Image.fromarray(_read_frame(file)).resize((width, height), Image.Resampling.BICUBIC))
    return frames


def _read_frame(file: str) -> Frames:
    with naming_frame(file):
        require_clip_file(Path(file))
        return read_still(file).frames[0]
