"""Opens a video file with PyAV, as a local file and nothing else."""

import av

# Playlists and concat scripts are left out: they would open whatever they name.
_FORMATS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,ogg,asf,mxf,gif,apng,h264,hevc,ivf,yuv4mpegpipe"


def open_container(path: str) -> av.container.InputContainer:
    options = {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
    return av.open(f"file:{path}", "r", container_options=options, metadata_errors="replace")
