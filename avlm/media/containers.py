"""Opens a video file with PyAV, as a local file and nothing else."""

from typing import Any

import av

# Playlists and concat scripts are left out: they would open whatever they name.
_FORMATS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,ogg,asf,mxf,gif,apng,h264,hevc,ivf,yuv4mpegpipe"
_SELF_DESCRIBING = (".mp4", ".mov", ".mkv", ".webm")
# Before version 19, PyAV refuses a file whose title isn't UTF-8.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def open_container(path: str, for_frames: bool = True) -> av.container.InputContainer:
    """FFmpeg decodes a few frames to learn how they are reordered. Other work can do without, and opens far sooner."""
    probing = {"skip_frame": "all"} if not for_frames and path.lower().endswith(_SELF_DESCRIBING) else {}
    options = {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
    return av.open(f"file:{path}", "r", options=probing, container_options=options, **_LENIENT_TAGS)
