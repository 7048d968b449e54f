"""Times `avlm check` as a whole process, on cuts of the throughput benchmark's 720p clips and a tiny Omni model."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from workloads import copy_start, write_sources

from tests.support import tiny_omni
from tests.support.inputs import hf_row, write_rows

LENGTHS = 50
ROWS_A_CLIP = 18


def write_eval(folder, clips, seconds):
    """The clips are hard links, so the page cache holds them and the disk's speed plays no part."""
    sources, draw = write_sources(folder, seconds), random.Random(0)
    for number in range(clips):
        if number < LENGTHS:
            copy_start(sources[number % len(sources)], folder / f"{number}.mp4", draw.uniform(5, 12) * seconds / 12)
        else:
            (folder / f"{number}.mp4").hardlink_to(folder / f"{number % LENGTHS}.mp4")
    options = "\n(A) The player in the white shirt." * 4
    questions = ((number % clips, f"Who won point {number}?{options}") for number in range(clips * ROWS_A_CLIP))
    return write_rows(folder / "rows.jsonl", [hf_row(f"{clip}.mp4", text) for clip, text in questions])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=2000)
    parser.add_argument("--seconds", type=int, default=12, help="of the longest clip")
    arguments = parser.parse_args()
    clips = arguments.clips
    with tempfile.TemporaryDirectory() as scratch:
        data, model = write_eval(Path(scratch), clips, arguments.seconds), tiny_omni.save_native(Path(scratch, "model"))
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "avlm", "check", "--model-path", model, "--data-path", data], check=True)
        print(f"{clips:,} clips took {time.monotonic() - started:.1f} s")
