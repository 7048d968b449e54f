"""Takes a run of pictures through the driver's parser and NVDEC, and checks each on its way.

Each packet is marked as a whole picture, so the parser hands it on at once. That tells which surface holds which
packet, with no need of the parser's timestamps or its order of display.
"""

from collections import deque
from collections.abc import Callable, Iterable
from ctypes import byref, c_void_p
from itertools import pairwise
from typing import Any

import numpy as np

from avlm.media.nvdec import MAX_CODED_PIXELS, MAX_SURFACES, DeclinedError, driver, require
from avlm.media.nvdec.bitstream import Picture
from avlm.media.nvdec.surfaces import Layout, Surfaces

Keep = Callable[[int, np.ndarray, np.ndarray], None]  # takes a picture's time, luma and chroma, which it must copy
Decode = Callable[[Iterable[Picture], tuple[int, int], Keep], None]

IN_FLIGHT = 4  # pictures, so that the engine has work while this thread hands one on


class Decoder:
    """For the thread that makes it."""

    def __init__(self, gpu: driver.Gpu) -> None:
        self._gpu, self._stream = gpu, c_void_p()
        self._surfaces: Surfaces | None = None
        gpu.use_in_this_thread()
        gpu.call("cuStreamCreate", byref(self._stream), 0)

    def decode(self, pictures: Iterable[Picture], size: tuple[int, int], keep: Keep) -> None:
        """Calls `keep` for those that are wanted, in order of decoding. `size` is a width and a height."""
        try:
            _Run(self._gpu, self._surfaces_for, size, keep).decode(pictures)
        except Exception:
            self._drop_surfaces()  # nothing of a damaged clip may reach the next
            raise

    def _surfaces_for(self, layout: Layout) -> Surfaces:
        if self._surfaces is None or self._surfaces.layout != layout:
            self._drop_surfaces()
            self._surfaces = Surfaces(self._gpu, self._stream, layout)
        return self._surfaces

    def _drop_surfaces(self) -> None:
        surfaces, self._surfaces = self._surfaces, None
        if surfaces:
            surfaces.close()


class _Run:
    """Has a parser of its own, so that it refers to no picture from before."""

    def __init__(
        self, gpu: driver.Gpu, surfaces_for: Callable[[Layout], Surfaces], size: tuple[int, int], keep: Keep
    ) -> None:
        self._call, self._surfaces_for, self._size, self._keep = gpu.call, surfaces_for, size, keep
        self._in_parser: Picture | None = None
        self._in_flight: deque[tuple[int, Picture]] = deque()  # each with its surface
        self._places: dict[int, tuple[int, int]] = {}  # in the stream's own order of display, by time
        self._errors: list[Exception] = []

    def decode(self, pictures: Iterable[Picture]) -> None:
        parser = c_void_p()
        parameters = driver.ParserParameters(
            codec=driver.H264,
            surfaces=1,  # until `_on_format` says how many
            on_format=driver.OnFormat(self._callback(self._on_format)),
            on_picture=driver.OnPicture(self._callback(self._on_picture)),
        )
        self._call("cuvidCreateVideoParser", byref(parser), byref(parameters))
        try:
            for picture in pictures:
                self._parse(parser, picture)
            while self._in_flight:
                self._finish_oldest()
        finally:
            self._call("cuvidDestroyVideoParser", parser)
        # Otherwise the CPU would go by the pictures' order, and not by their times.
        places = (self._places[time] for time in sorted(self._places))
        require(all(early < late for early, late in pairwise(places)), "its times are not in its pictures' order")

    def _parse(self, parser: c_void_p, picture: Picture) -> None:
        self._in_parser = picture
        packet = driver.Packet(flags=driver.END_OF_PICTURE, size=len(picture.data), data=picture.data)
        try:
            self._call("cuvidParseVideoData", parser, byref(packet))
        finally:
            if self._errors:
                raise self._errors.pop()
        require(self._in_parser is None or picture.is_leading, "the parser found no picture in a packet")

    def _callback(self, handle: Callable[[Any], int]) -> Callable[[object, Any], int]:
        """An exception can't pass through the driver, so it waits until the parser has returned."""

        def callback(_: object, pointer: Any) -> int:
            try:
                return 0 if self._errors else handle(pointer.contents)
            except Exception as error:
                self._errors.append(error)
                return 0

        return callback

    def _on_format(self, form: driver.Format) -> int:
        layout = Layout(form.coded_width, form.coded_height, form.min_surfaces + IN_FLIGHT)
        require(tuple(form.shown_area) == (0, 0, *self._size), "it is cropped in an unusual way")
        require(layout.width * layout.height <= MAX_CODED_PIXELS, "its frames are too large")
        require(layout.surfaces <= MAX_SURFACES, "it needs too many surfaces")
        while self._in_flight:
            self._finish_oldest()
        self._surfaces = self._surfaces_for(layout)
        return layout.surfaces

    def _on_picture(self, parameters: driver.PictureParameters) -> int:
        picture, self._in_parser = self._in_parser, None
        if picture is None:
            raise DeclinedError("the parser found two pictures in a packet")
        while len(self._in_flight) >= IN_FLIGHT or any(taken == parameters.surface for taken, _ in self._in_flight):
            self._finish_oldest()
        self._surfaces.begin(parameters)
        if not picture.is_leading:
            self._in_flight.append((parameters.surface, picture))
            self._places[picture.time] = (picture.period, parameters.order_count)
        return 1

    def _finish_oldest(self) -> None:
        surface, picture = self._in_flight.popleft()
        self._surfaces.require_flawless(surface)
        if picture.is_wanted:
            self._keep(picture.time, *self._surfaces.fetch(surface))
