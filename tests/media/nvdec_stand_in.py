"""The GPU's helper process, with FFmpeg in the place of NVDEC. A clip's width can make it hang or crash."""

import os
import threading

import av
import numpy as np

from avlm.media.nvdec import helper, require

ABSENT_GPU = 9
WIDTH_THAT_HANGS, WIDTH_THAT_CRASHES = 34, 38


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


class FrailDecoder(Decoder):
    def decode(self, pictures, size, keep):
        if size[0] == WIDTH_THAT_HANGS:
            threading.Event().wait()
        if size[0] == WIDTH_THAT_CRASHES:
            os._exit(139)
        super().decode(pictures, size, keep)


if __name__ == "__main__":
    helper.Gpu = lambda number: require(number != ABSENT_GPU, "no such GPU")
    helper.Decoder = FrailDecoder
    helper.main()
