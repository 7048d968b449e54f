"""A decoded picture's colours as RGB."""

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from avlm.errors import RowError
from avlm.media.clip import Frames
from avlm.media.containers import is_unsupported

_BT2020_CONSTANT_LUMINANCE = 10  # in FFmpeg's AVColorSpace


def as_rgb(frame: av.VideoFrame, size: tuple[int, int], converter: VideoReformatter) -> Frames:
    """`size` is a width and a height."""
    # FFmpeg refuses this variant of BT.2020. In training, decord's older one took it for the common variant.
    matrix = Colorspace.BT2020 if frame.colorspace == _BT2020_CONSTANT_LUMINANCE else None
    try:
        converted = converter.reformat(frame, *size, format="rgb24", src_colorspace=matrix, threads=1)
    except av.FFmpegError as error:
        if not is_unsupported(error):
            raise
        raise RowError("its colour space or pixel format is unsupported; convert it to yuv420p in BT.709") from None
    return np.asarray(converted.to_ndarray(), np.uint8)
