"""From a path to a `Clip`, or to a `RowError` that names what is wrong with the file."""

import io
import stat
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
from PIL import Image

from avlm.errors import RowError, describe
from avlm.media.audio import read_sound
from avlm.media.clip import UNKNOWN_FPS, Clip, Frames, MediaOptions
from avlm.media.video import DECODERS

SQUARE_SIZE = (512, 512)
_STILL_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def read_clip(path: str, options: MediaOptions) -> Clip:
    try:
        _check_file(Path(path))
        clip = _read_still(path) if Path(path).suffix.lower() in _STILL_SUFFIXES else _read_video(path, options)
        if options.jpeg_round_trip or options.square:
            clip = replace(clip, frames=np.stack([_adjust(frame, options) for frame in clip.frames]))
        return clip
    except av.FFmpegError as error:
        raise RowError(f"{path}: can't be decoded, so it is damaged or not a video ({error.strerror})") from None
    except OSError as error:
        raise RowError(f"{path}: {error.strerror or error}") from None
    except Exception as error:
        raise RowError(f"{path}: {describe(error)}") from None


def _check_file(path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise RowError("not a regular file")
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise RowError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise RowError("this is a Git LFS pointer, not the clip; run `git lfs pull`")


def _read_still(path: str) -> Clip:
    with Image.open(path) as image:
        return Clip(np.array(image.convert("RGB"))[None], [0], UNKNOWN_FPS)


def _read_video(path: str, options: MediaOptions) -> Clip:
    clip = DECODERS[options.decoder](path, options.rule)
    return replace(clip, sound=read_sound(path, options.sampling_rate)) if options.sampling_rate else clip


def _adjust(frame: Frames, options: MediaOptions) -> Frames:
    image = Image.fromarray(frame)
    if options.jpeg_round_trip:
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=75, subsampling="4:2:0")
        image = Image.open(encoded)
    return np.asarray(image.resize(SQUARE_SIZE, Image.Resampling.BICUBIC) if options.square else image)
