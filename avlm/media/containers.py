"""Opens a video or sound file with PyAV, as a local file and nothing else."""

import errno
from contextlib import suppress
from pathlib import Path
from typing import Any

import av

from avlm.errors import RowError
from avlm.media.paths import as_spelt_on_disk, require_clip_file

# Playlists, concat scripts and image sequences are left out: they would open whatever they name.
_VIDEO_FORMATS = (
    "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,live_flv,ogg,asf,mxf,dv,nut,rm,wtv,gif,apng,"
    "h264,hevc,mpegvideo,m4v,obu,ivf,yuv4mpegpipe"
)
_SOUND_FORMATS = "wav,w64,aiff,caf,flac,mp3,aac,ac3,eac3"
_SELF_DESCRIBING = (".mp4", ".mov", ".mkv", ".webm")
# Before version 19, PyAV refuses a file whose title isn't UTF-8.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def open_container(path: str, for_frames: bool = True) -> av.container.InputContainer:
    """FFmpeg decodes a few frames to learn how they are reordered. Other work can do without, and opens far sooner."""
    probing = {"skip_frame": "all"} if not for_frames and path.lower().endswith(_SELF_DESCRIBING) else {}
    options = {"protocol_whitelist": "file", "format_whitelist": f"{_VIDEO_FORMATS},{_SOUND_FORMATS}"}
    try:
        return av.open(f"file:{path}", "r", options=probing, container_options=options, **_LENIENT_TAGS)
    except av.ArgumentError:  # FFmpeg knows the format, and the list doesn't have it
        raise RowError("its format is unsupported, or it is a playlist and not a video; convert it to mp4") from None


def length_of(path: str) -> float | None:
    """In seconds, by the headers. None for all but a video or sound file that states it."""
    with suppress(OSError, ValueError, RowError, av.FFmpegError):
        require_clip_file(Path(path := as_spelt_on_disk(path)))
        with open_container(path, for_frames=False) as container:
            if container.duration:
                # Matroska states the time of its end, and its clock need not begin at 0.
                start = container.start_time if container.format.name.startswith("matroska") else 0
                return (container.duration - (start or 0)) / av.time_base
    return None


def is_unsupported(error: av.FFmpegError) -> bool:
    """Whether FFmpeg lacks a feature, so that the file may well be intact."""
    lacks_code = isinstance(error, av.PatchWelcomeError | av.DecoderNotFoundError | av.ExperimentalError)
    return lacks_code or error.errno in (errno.ENOSYS, errno.ENOTSUP)
