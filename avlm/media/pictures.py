"""A decoded picture as it is shown: in RGB, turned and mirrored."""

import struct
from typing import NamedTuple, Self

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from avlm.errors import RowError
from avlm.media.clip import Frames
from avlm.media.containers import is_unsupported

_BT2020_CONSTANT_LUMINANCE = 10  # in FFmpeg's AVColorSpace


class Orientation(NamedTuple):
    """The turn and mirroring that set a decoded picture upright."""

    transposed: bool = False
    row_step: int = 1  # -1 reverses them, after any transposing
    column_step: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> Self:
        """To the nearest quarter turn. The matrix takes a point (x, y) to (ax + cy, bx + dy)."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        transposed = abs(b) > abs(a)
        return cls(transposed, *(-1 if factor < 0 else 1 for factor in ((b, c) if transposed else (d, a))))

    def apply(self, picture: np.ndarray) -> np.ndarray:
        return (picture.swapaxes(0, 1) if self.transposed else picture)[:: self.row_step, :: self.column_step]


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
