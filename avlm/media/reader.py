"""From a path to a `Clip` or its `Outline`, or to a `RowError` that names what is wrong with the file."""

import io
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
from avlm.media.containers import is_unsupported, open_container
from avlm.media.packets import list_packets
from avlm.media.paths import as_spelt_on_disk, require_clip_file
from avlm.media.stills import is_still, read_still
from avlm.media.video import DECODERS, VideoDecoder

SQUARE_SIZE = (512, 512)


def read_clip(path: str, options: MediaOptions, decode: VideoDecoder | None = None) -> Clip:
    """`decode` stands in for the decoder that the options name."""
    with usable_file(path) as path:
        clip = read_still(path) if is_still(path) else _read_video(path, options, decode or DECODERS[options.decoder])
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
    with usable_file(path) as path, open_container(path, for_frames=False) as container:
        rate = options.sampling_rate
        samples = stated_samples(path, rate, options.seconds_in_context) if rate else 0
        packets = list_packets(container)
        indices, fps, ticks = packets.timeline.choose(options.rule)
        require_frames_fit(len(indices), *packets.size)
        return Outline(tuple(ticks or indices), fps, SQUARE_SIZE if options.square else packets.size, samples)


@contextmanager
def usable_file(path: str) -> Iterator[str]:
    """Gives the path to open, and turns any fault met within into a RowError that names it."""
    try:
        path = as_spelt_on_disk(path)
        require_clip_file(Path(path))
        yield path
    except av.FFmpegError as error:
        if is_unsupported(error):
            raise RowError(f"{path}: its encoding is unsupported ({error.strerror}); convert it to H.264") from None
        raise RowError(f"{path}: can't be decoded, so it is damaged or not a video ({error.strerror})") from None
    except OSError as error:
        raise RowError(f"{path}: {error.strerror or error}") from None
    except Exception as error:
        raise RowError(f"{path}: {describe(error)}") from None


def _read_video(path: str, options: MediaOptions, decode: VideoDecoder) -> Clip:
    """The sound comes first, so that a clip with too much of it fails at once."""
    sound = read_sound(path, options.sampling_rate, options.seconds_in_context) if options.sampling_rate else None
    # For decord too: it would open a playlist, and its own errors name no cause.
    with open_container(path, for_frames=False) as container:
        packets = list_packets(container)
    return replace(decode(path, packets, options.rule), sound=sound)


def _adjust(frame: Frames, options: MediaOptions) -> Frames:
    image = Image.fromarray(frame)
    if options.jpeg_round_trip:
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=75, subsampling="4:2:0")
        image = Image.open(encoded)
    return np.asarray(image.resize(SQUARE_SIZE, Image.Resampling.BICUBIC) if options.square else image)
