"""Opens a video file with PyAV, as a local file and nothing else."""

import errno
from typing import Any

import av
from av.stream import Disposition

from avlm.errors import RowError

# Playlists, concat scripts and image sequences are left out: they would open whatever they name.
_VIDEO_FORMATS = (
    "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,live_flv,ogg,asf,mxf,dv,nut,rm,wtv,gif,apng,"
    "h264,hevc,mpegvideo,m4v,obu,ivf,yuv4mpegpipe"
)
_SOUND_FORMATS = "wav,w64,aiff,caf,flac,mp3,aac,ac3,eac3"  # opened only to tell the user what they are
_SELF_DESCRIBING = (".mp4", ".mov", ".mkv", ".webm")
# Before version 19, PyAV refuses a file whose title isn't UTF-8.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def open_container(path: str, for_frames: bool = True) -> av.container.InputContainer:
    """FFmpeg decodes a few frames to learn how they are reordered. Other work can do without, and opens far sooner."""
    probing = {"skip_frame": "all"} if not for_frames and path.lower().endswith(_SELF_DESCRIBING) else {}
    options = {"protocol_whitelist": "file", "format_whitelist": f"{_VIDEO_FORMATS},{_SOUND_FORMATS}"}
    try:
        container = av.open(f"file:{path}", "r", options=probing, container_options=options, **_LENIENT_TAGS)
    except av.ArgumentError:  # FFmpeg knows the format, and the list doesn't have it
        raise RowError("its format is unsupported, or it is a playlist and not a video; convert it to mp4") from None
    has_only_covers = all(stream.disposition & Disposition.attached_pic for stream in container.streams.video)
    if container.streams.audio and has_only_covers:
        container.close()
        raise RowError("it holds sound and no video stream, which is unsupported")
    return container


def is_unsupported(error: av.FFmpegError) -> bool:
    """Whether FFmpeg lacks a feature, so that the file may well be intact."""
    lacks_code = isinstance(error, av.PatchWelcomeError | av.DecoderNotFoundError | av.ExperimentalError)
    return lacks_code or error.errno in (errno.ENOSYS, errno.ENOTSUP)
