"""From a medium to a `Clip` or its `Outline`, or to a `RowError` that names what is wrong with the file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
from PIL import Image

from avlm.errors import RowError, describe
from avlm.media.clip import UNKNOWN_FPS, Clip, Frames, MediaOptions, Outline, require_frames_fit
from avlm.media.containers import is_unsupported
from avlm.media.paths import as_spelt_on_disk, require_clip_file
from avlm.media.sources import open_source
from avlm.media.video import DECODERS, VideoDecoder

SQUARE_SIZE = (512, 512)


def read_clip(path: str, options: MediaOptions, decode: VideoDecoder | None = None) -> Clip:
    """`decode` stands in for the decoder that the options name."""
    with _naming_faults(path), open_source(path, options, decode or DECODERS[options.decoder]) as source:
        rate, kind = options.sampling_rate, options.medium.kind
        sound = source.sound(rate) if rate else None  # first, so that a clip with too much of it fails at once
        _require_heard(options, sound is not None)
        if not _is_seen(options):
            return Clip(np.empty((0, 0, 0, 3), np.uint8), [], UNKNOWN_FPS, sound, kind=kind)
        clip = replace(source.pictures(), sound=sound, kind=kind)
        if kind == "image":  # these settings are about a video's frames
            return clip
        if options.square:
            require_frames_fit(len(clip.frames), *SQUARE_SIZE)
        if options.jpeg_round_trip or options.square:
            clip = replace(clip, frames=np.stack([_adjust(frame, options) for frame in clip.frames]))
        return clip


def decode_outline(path: str, options: MediaOptions) -> Outline:
    """Meets every fault that a run would."""
    clip = read_clip(path, options)
    _, height, width, _ = clip.frames.shape
    samples = 0 if clip.sound is None else len(clip.sound)
    return Outline(tuple(clip.steady_indices), clip.fps, (height, width), samples, clip.kind)


def skim_outline(path: str, options: MediaOptions) -> Outline:
    """Reads every packet but decodes only the first frame, so it misses damage inside a later one."""
    with _naming_faults(path), open_source(path, options, DECODERS[options.decoder]) as source:
        rate, kind = options.sampling_rate, options.medium.kind
        samples = source.stated_samples(rate) if rate else 0
        _require_heard(options, samples > 0)
        if not _is_seen(options):
            return Outline((), UNKNOWN_FPS, (0, 0), samples, kind)
        (indices, fps, ticks), size = source.skim()
        require_frames_fit(len(indices), *size)
        size = SQUARE_SIZE if options.square and kind != "image" else size
        return Outline(tuple(ticks or indices), fps, size, samples, kind)


@contextmanager
def usable_file(path: str) -> Iterator[str]:
    """Gives the path to open, and turns any fault met within into a RowError that names it."""
    with _naming_faults(path):
        require_clip_file(Path(path := as_spelt_on_disk(path)))
        yield path


@contextmanager
def _naming_faults(path: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if is_unsupported(error):
            raise RowError(f"{path}: its encoding is unsupported ({error.strerror}); convert it to H.264") from None
        raise RowError(f"{path}: can't be decoded, so it is damaged or not a video ({error.strerror})") from None
    except OSError as error:
        raise RowError(f"{path}: {error.strerror or error}") from None
    except Exception as error:
        raise RowError(f"{path}: {describe(error)}") from None


def _is_seen(options: MediaOptions) -> bool:
    return options.has_pictures and options.medium.kind != "sound"


def _require_heard(options: MediaOptions, has_sound: bool) -> None:
    if options.medium.kind == "sound" and options.sampling_rate and not has_sound:
        where = "the stretch" if options.medium.is_stretch else "it"
        raise RowError(f"{where} is given as sound, but has none, or too little to hear")


def _adjust(frame: Frames, options: MediaOptions) -> Frames:
    image = Image.fromarray(frame)
    if options.jpeg_round_trip:
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=75, subsampling="4:2:0")
        image = Image.open(encoded)
    return np.asarray(image.resize(SQUARE_SIZE, Image.Resampling.BICUBIC) if options.square else image)
