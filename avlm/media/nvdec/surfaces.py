"""One NVDEC decoder: pictures go into its numbered surfaces, and come out in host memory."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np

from avlm.media.nvdec import driver, require

POLL_SECONDS = 0.001
POLLS = 50


class Layout(NamedTuple):
    """All that a decoder is made for. It serves any clip with the same."""

    width: int  # as coded, in whole macroblocks
    height: int
    surfaces: int


class Surfaces:
    def __init__(self, gpu: driver.Gpu, stream: c_void_p, layout: Layout) -> None:
        self.layout, self._call, self._stream = layout, gpu.call, stream
        self._decoder, self._pinned = c_void_p(), c_void_p()
        size = (layout.width, layout.height)  # the same throughout, so that the hardware scales nothing
        parameters = driver.DecoderParameters(
            codec=driver.H264,
            chroma_format=driver.CHROMA_420,
            flags=driver.USE_VIDEO_ENGINES,
            coded_size=size,
            max_size=size,
            output_size=size,
            surfaces=layout.surfaces,
            output_surfaces=2,
        )
        self._call("cuvidCreateDecoder", byref(self._decoder), byref(parameters))

    def begin(self, picture: driver.PictureParameters) -> None:
        self._call("cuvidDecodePicture", self._decoder, byref(picture))

    def require_flawless(self, surface: int) -> None:
        """Waits for the picture. Mapping waits too, but runs a kernel, for which the model's must make way."""
        for _ in range(POLLS):
            if (status := self._status(surface)) > driver.IN_PROGRESS:
                break
            time.sleep(POLL_SECONDS)
        else:
            with self._mapped(surface):
                self._call("cuStreamSynchronize", self._stream)
                status = self._status(surface)
        require(status == driver.SUCCESS, f"NVDEC gave a picture the status {status}")

    def fetch(self, surface: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of luma, and those of interleaved chroma, with their padding. The next call overwrites them."""
        height = self.layout.height
        with self._mapped(surface) as (address, pitch):
            size = pitch * height * 3 // 2
            if not self._pinned:  # a decoder's pitch never changes
                self._call("cuMemAllocHost_v2", byref(self._pinned), c_size_t(size))
                self._rows = np.ctypeslib.as_array(ctypes.cast(self._pinned, ctypes.POINTER(ctypes.c_ubyte)), (size,))
            require(size == self._rows.size, "NVDEC changed the length of its rows")
            self._call("cuMemcpyDtoHAsync_v2", self._pinned, address, c_size_t(size), self._stream)
            self._call("cuStreamSynchronize", self._stream)
        rows = self._rows.reshape(-1, pitch)
        return rows[:height], rows[height:]

    def close(self) -> None:
        self._call("cuvidDestroyDecoder", self._decoder)
        if self._pinned:
            self._call("cuMemFreeHost", self._pinned)

    def _status(self, surface: int) -> int:
        status = driver.Status()
        self._call("cuvidGetDecodeStatus", self._decoder, surface, byref(status))
        return status.status

    @contextmanager
    def _mapped(self, surface: int) -> Iterator[tuple[c_uint64, int]]:
        address, pitch, parameters = c_uint64(), c_uint(), driver.MapParameters(is_progressive=1, stream=self._stream)
        self._call("cuvidMapVideoFrame64", self._decoder, surface, byref(address), byref(pitch), byref(parameters))
        try:
            yield address, pitch.value
        finally:
            self._call("cuvidUnmapVideoFrame64", self._decoder, address)
