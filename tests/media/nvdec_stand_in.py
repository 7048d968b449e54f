"""The GPU's helper process, with FFmpeg in the place of NVDEC. A clip's name can make it hang or crash."""

import os
import threading

import av
import numpy as np

from avlm.media.nvdec import helper, require
from avlm.media.nvdec.frames import read_clip_with

ABSENT_GPU = 9


class Decoder:
    """Like NVDEC, it knows only the bitstream, and gives padded NV12."""

    def __init__(self, gpu=None):
        pass

    def decode(self, pictures, size, keep):
        codec, packets, wanted = av.CodecContext.create("h264", "r"), [], set()
        codec.thread_count = 1
        for picture in pictures:
            packets.append(av.Packet(picture.data))
            packets[-1].pts = picture.time
            wanted |= {picture.time} if picture.is_wanted else set()
        for frame in (frame for packet in [*packets, None] for frame in codec.decode(packet)):
            require(not frame.is_corrupt, "the stand-in found damage")
            if frame.pts in wanted:
                y, u, v = (np.frombuffer(plane, np.uint8).reshape(plane.height, -1) for plane in frame.planes)
                keep(frame.pts, np.pad(y, (0, 16)), np.pad(np.dstack([u, v]).reshape(len(u), -1), (0, 8)))


def read_by_name(decode, path, options):
    if path.endswith("hangs.mp4"):
        threading.Event().wait()
    if path.endswith("crashes.mp4"):
        os._exit(139)
    return read_clip_with(decode, path, options)


if __name__ == "__main__":
    helper.Gpu = lambda number: require(number != ABSENT_GPU, "no such GPU")
    helper.Decoder, helper.read_clip_with = Decoder, read_by_name
    helper.main()
