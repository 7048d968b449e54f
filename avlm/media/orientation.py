"""How a stored picture must be turned and mirrored to be shown."""

import struct
from typing import NamedTuple, Self

import av
import numpy as np


class Orientation(NamedTuple):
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
