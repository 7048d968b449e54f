"""What we use of the NVIDIA driver's libcuda and libnvcuvid. The layouts are those of 64-bit Linux."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_int, c_int64, c_ubyte, c_uint, c_ulong, c_void_p

from avlm.media.nvdec import require

H264, CHROMA_420, USE_VIDEO_ENGINES = 4, 1, 4
END_OF_PICTURE = 8
IN_PROGRESS, SUCCESS = 1, 2
_BLOCKING_SYNC = 4  # a thread that waits sleeps, where by default it spins


class Capabilities(Structure):
    """CUVIDDECODECAPS"""

    _fields_ = (
        ("codec", c_int),
        ("chroma_format", c_int),
        ("_0", c_ubyte * 16),
        ("is_supported", c_ubyte),
        ("_1", c_ubyte * 63),
    )


class Format(Structure):
    """The start of CUVIDEOFORMAT"""

    _fields_ = (
        ("_0", c_ubyte * 15),
        ("min_surfaces", c_ubyte),
        ("coded_width", c_uint),
        ("coded_height", c_uint),
        ("shown_area", c_int * 4),  # left, top, right, bottom
    )


class PictureParameters(Structure):
    """The start of CUVIDPICPARAMS, for H.264"""

    _fields_ = (("_0", c_ubyte * 8), ("surface", c_int), ("_1", c_ubyte * 268), ("order_count", c_int))


OnFormat = CFUNCTYPE(c_int, c_void_p, POINTER(Format))
OnPicture = CFUNCTYPE(c_int, c_void_p, POINTER(PictureParameters))


class ParserParameters(Structure):
    """CUVIDPARSERPARAMS"""

    _fields_ = (
        ("codec", c_int),
        ("surfaces", c_uint),
        ("_0", c_ubyte * 40),
        ("on_format", OnFormat),
        ("on_picture", OnPicture),
        ("_1", c_ubyte * 72),
    )


class Packet(Structure):
    """CUVIDSOURCEDATAPACKET"""

    _fields_ = (("flags", c_ulong), ("size", c_ulong), ("data", ctypes.c_char_p), ("_0", c_int64))


class DecoderParameters(Structure):
    """CUVIDDECODECREATEINFO. What is left zero means 8 bits, NV12, and no cropping or deinterlacing."""

    _fields_ = (
        ("coded_size", c_ulong * 2),  # each size is a width and a height
        ("surfaces", c_ulong),
        ("codec", c_int),
        ("chroma_format", c_int),
        ("flags", c_ulong),
        ("_0", c_ubyte * 16),
        ("max_size", c_ulong * 2),
        ("_1", c_ubyte * 24),
        ("output_size", c_ulong * 2),
        ("output_surfaces", c_ulong),
        ("_2", c_ubyte * 56),
    )


class MapParameters(Structure):
    """CUVIDPROCPARAMS"""

    _fields_ = (("is_progressive", c_int), ("_0", c_ubyte * 52), ("stream", c_void_p), ("_1", c_ubyte * 200))


class Status(Structure):
    """CUVIDGETDECODESTATUS"""

    _fields_ = (("status", c_int), ("_0", c_ubyte * 124), ("_1", c_void_p * 8))


class Gpu:
    """A CUDA context on a GPU that decodes H.264."""

    def __init__(self, number: int) -> None:
        """`number` counts the visible GPUs, as torch does."""
        self._cuda, self._cuvid = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvcuvid.so.1")
        device, self._context = c_int(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(device), number)
        self.call("cuCtxCreate_v2", byref(self._context), _BLOCKING_SYNC, device)
        capabilities = Capabilities(codec=H264, chroma_format=CHROMA_420)
        self.call("cuvidGetDecoderCaps", byref(capabilities))
        require(capabilities.is_supported, "the GPU has no decoder for H.264")

    def use_in_this_thread(self) -> None:
        self.call("cuCtxSetCurrent", self._context)

    def call(self, name: str, *arguments: object) -> None:
        """A plain number is passed as a C int, so any wider one must come in its ctypes type."""
        error = getattr(self._cuvid if name.startswith("cuvid") else self._cuda, name)(*arguments)
        require(not error, f"{name} failed with CUDA error {error}")
