"""Decodes clips on a GPU's video engines, to the very frames that the CPU gives. Start at `lanes.py`."""

from avlm.errors import RowError

MAX_LANES = 10  # clips at a time. An H100 has 7 engines, and a lane spends part of its time on the CPU
MAX_CODED_PIXELS = 1920 * 1088
MAX_SURFACES = 24  # pictures that a lane's decoder holds; at both limits, it takes about 130 MiB of the GPU


class DeclinedError(RowError):
    """NVDEC's frames might not be the CPU's, so the CPU must decide about this clip."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise DeclinedError(otherwise)
