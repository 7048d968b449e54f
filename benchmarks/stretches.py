"""Stretches of one long file against the same stretches as clips, both through the pool of decode workers.

The long file repeats the packets of a short one. Each clip holds just its stretch, encoded again so that it begins with
a key frame. Each figure comes from a fresh pool, so it includes opening the long file in every worker.
"""

import argparse
import random
import re
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

import av
import numpy as np
import psutil

from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.paths import MediaRef
from avlm.media.pool import DecodePool
from tests.support.inputs import SAMPLING_RATE, write_video

OPTIONS = MediaOptions(FrameRule(2, 128), sampling_rate=16000)
FPS, LOOP_SECONDS = 30, 16  # a whole number of AAC packets
OFFSETS = (0.3, 1.1, 2.9, 3.7)  # of stretches in the loop, between its key frames
ENCODING = {"preset": "veryfast", "g": str(2 * FPS), "crf": "26"}


def write_pan(path, height, start, seconds):
    """Textured pictures with B-frames, a key frame every two seconds, and noise."""
    noise, width, frames = np.random.default_rng(0), height * 16 // 9, FPS * LOOP_SECONDS
    scene = noise.integers(0, 256, ((height + frames) // 8 + 1, (width + 3 * frames) // 8 + 1, 3), np.uint8)
    scene = scene.repeat(8, 0).repeat(8, 1)
    pictures = (scene[n : n + height, 3 * n : 3 * n + width].copy() for n in range(round(start * FPS), frames))
    sound = noise.normal(0, 0.1, seconds * SAMPLING_RATE)
    return write_video(path, islice(pictures, seconds * FPS), FPS, sound, options=ENCODING)


def repeat(source, path, loops):
    with av.open(str(source)) as reader, av.open(str(path), "w") as writer:
        streams = [writer.add_stream_from_template(stream) for stream in reader.streams]
        for loop in range(loops):
            reader.seek(0)
            for packet in reader.demux():
                if packet.pts is not None and 0 <= packet.pts * packet.time_base < LOOP_SECONDS:
                    shift = int(loop * LOOP_SECONDS / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, (packet.dts or 0) + shift
                    packet.stream = streams[packet.stream.index]
                    writer.mux(packet)
    return path


def stretches_of(path, loops, count, seconds):
    """In no order, as the ranks of a run take them."""
    draw = random.Random(0)
    starts = (draw.randrange(loops) * LOOP_SECONDS + OFFSETS[number % len(OFFSETS)] for number in range(count))
    return [MediaRef(str(path), start=start, end=start + seconds) for start in starts]


def measure(name, media, workers):
    with ThreadPoolExecutor(workers) as threads, closing(DecodePool(workers, 600)) as pool:
        started = time.monotonic()
        frames = sum(threads.map(lambda medium: len(pool.read(medium.path, OPTIONS.showing(medium)).frames), media))
        wall, children = time.monotonic() - started, psutil.Process().children()
        cpu, peak = sum(sum(child.cpu_times()[:2]) for child in children), max(map(peak_mib, children))
    print(f"{name}: {frames:,} frames in {wall:.1f} s and {cpu:.1f} CPU s; a worker's peak memory is {peak} MiB")
    return np.array([wall, cpu])


def peak_mib(process):
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) >> 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--container", choices=("mp4", "mkv", "ts"), default="mp4", help="of the long file")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--height", type=int, default=360, help="of the pictures")
    parser.add_argument("--toy", action="store_true", help="tiny files, to see that it runs")
    arguments = parser.parse_args()
    height, loops, count, seconds = (72, 4, 4, 1) if arguments.toy else (arguments.height, 225, 200, 10)
    with tempfile.TemporaryDirectory() as temporary:
        folder, workers = Path(temporary), arguments.workers
        loop = write_pan(folder / "loop.mp4", height, 0, LOOP_SECONDS)
        cuts = [write_pan(folder / f"cut_{offset}.mp4", height, offset, seconds) for offset in OFFSETS]
        clips = [MediaRef(str(shutil.copy(cuts[n % len(cuts)], folder / f"{n}.mp4"))) for n in range(count)]
        as_clips = measure(f"{count} clips of {seconds} s", clips, workers)
        for length in (max(1, loops // 12), loops):
            path = repeat(loop, folder / f"{length}.{arguments.container}", length)
            name = f"{count} stretches of {length * LOOP_SECONDS / 60:.0f} minutes ({path.stat().st_size >> 20} MiB)"
            wall, cpu = measure(name, stretches_of(path, length, count, seconds), workers) / as_clips
        print(f"stretches of the long file take {wall:.2f} times as long as clips, and {cpu:.2f} times the CPU time")


if __name__ == "__main__":
    main()
