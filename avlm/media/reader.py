"""From a path to a `Clip` or its `Outline`, or to a `RowError` that names what is wrong with the file."""

import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
from PIL import Image

from avlm.errors import RowError, describe
from avlm.media.audio import read_sound, stated_samples
from avlm.media.clip import Clip, Frames, MediaOptions, Outline, require_frames_fit
from avlm.media.containers import open_container
from avlm.media.packets import list_packets
from avlm.media.paths import as_spelt_on_disk
from avlm.media.stills import is_still, read_still
from avlm.media.truncation import require_whole
from avlm.media.video import DECODERS

SQUARE_SIZE = (512, 512)


def read_clip(path: str, options: MediaOptions) -> Clip:
    with _usable_file(path) as path:
        clip = read_still(path) if is_still(path) else _read_video(path, options)
        if options.square:
            require_frames_fit(len(clip.frames), *SQUARE_SIZE)
        if options.jpeg_round_trip or options.square:
            clip = replace(clip, frames=np.stack([_adjust(frame, options) for frame in clip.frames]))
        return clip


def decode_outline(path: str, options: MediaOptions) -> Outline:
    """Meets every fault that a run would."""
    clip = read_clip(path, options)
    _, height, width, _ = clip.frames.shape
    return Outline(tuple(clip.steady_indices), clip.fps, (height, width), 0 if clip.sound is None else len(clip.sound))


def skim_outline(path: str, options: MediaOptions) -> Outline:
    """Reads every packet but decodes only the first frame, so it misses damage inside a later one."""
    if is_still(path):
        return decode_outline(path, options)
    with _usable_file(path) as path, open_container(path, for_frames=False) as container:
        packets = list_packets(container)
        indices, fps, ticks = packets.timeline.choose(options.rule)
        require_frames_fit(len(indices), *packets.size)
        samples = stated_samples(container, options.sampling_rate) if options.sampling_rate else 0
        return Outline(tuple(ticks or indices), fps, SQUARE_SIZE if options.square else packets.size, samples)


@contextmanager
def _usable_file(path: str) -> Iterator[str]:
    """Gives the path to open, and turns any fault met within into a RowError that names it."""
    try:
        path = as_spelt_on_disk(path)
        _check_file(Path(path))
        yield path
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
        require_whole(file)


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
