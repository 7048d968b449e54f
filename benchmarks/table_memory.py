"""Peak memory of reading the same flat rows into a `Dataset` from JSONL, CSV and parquet, each in a fresh process.

    python benchmarks/table_memory.py [--rows 1000000] [--rows-a-clip 30]

The peak is of the process and any that it starts, together. It needs Linux.
"""

import argparse
import csv
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

WORDS = "player serve rally winner error net line court left right forehand backhand white shirt cap point".split()  # noqa: SIM905
FORMATS = ("jsonl", "csv", "parquet")
READ = """
import re, sys
from avlm.config.parts import Data
from avlm.config.presets import Preset
from avlm.data.dataset import Dataset
dataset = Dataset(Data(data_path=sys.argv[1], video_root="/clips"), Preset())
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(peak, len(dataset), len(dataset.clips), repr(dataset.row(len(dataset) - 1).turns))
"""


def made_up_rows(count: int, rows_a_clip: int) -> Iterator[dict[str, str]]:
    words = random.Random(0)
    for number in range(count):
        clip = number // rows_a_clip
        yield {
            "id": f"q{number}",
            "video": f"match_{clip // 180:03}/point_{clip:06}.mp4",
            "class": f"class_{number % 16}",
            "question": " ".join(words.choices(WORDS, k=20)),
            **{letter: " ".join(words.choices(WORDS, k=5)) for letter in "ABCD"},
            "answer": words.choice("ABCD"),
        }


def write_files(folder: Path, count: int, rows_a_clip: int) -> None:
    """The parquet file has pyarrow's defaults, so a million rows are one row group."""
    import pyarrow.parquet

    rows, batches = made_up_rows(count, rows_a_clip), []
    with (folder / "rows.jsonl").open("w") as lines, (folder / "rows.csv").open("w", newline="") as cells:
        table = csv.DictWriter(cells, list(next(made_up_rows(1, 1))))
        table.writeheader()
        while batch := list(islice(rows, 10_000)):
            lines.writelines(json.dumps(row) + "\n" for row in batch)
            table.writerows(batch)
            batches.append(pyarrow.RecordBatch.from_pylist(batch))
    pyarrow.parquet.write_table(pyarrow.Table.from_batches(batches), folder / "rows.parquet")


def measure(path: Path) -> tuple[float, float, float, str]:
    """MiB at the process's own peak, and with its child while it has one; seconds; and what was read."""
    began, with_child = time.monotonic(), 0
    with subprocess.Popen([sys.executable, "-c", READ, path], stdout=subprocess.PIPE, text=True) as reader:
        process = psutil.Process(reader.pid)
        while reader.poll() is None:
            with suppress(psutil.NoSuchProcess, FileNotFoundError, StopIteration):
                for child in process.children():
                    status = Path(f"/proc/{child.pid}/status").read_text().splitlines()
                    peak = int(next(line for line in status if line.startswith("VmHWM")).split()[1]) * 1024
                    with_child = max(with_child, peak + process.memory_info().rss)
            time.sleep(0.05)
        own, _, what = reader.communicate()[0].partition(" ")
    return int(own) / 1024, with_child / 2**20, time.monotonic() - began, what


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rows-a-clip", type=int, default=30)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        writer = multiprocessing.Process(target=write_files, args=(Path(folder), arguments.rows, arguments.rows_a_clip))
        writer.start()
        writer.join()
        print("| Format | File, MiB | Peak, MiB | Once pyarrow has ended | While it runs | Seconds |")
        print("|---" * 6 + "|")
        read = set()
        for name in FORMATS:
            path = Path(folder, f"rows.{name}")
            own, with_child, seconds, what = measure(path)
            read.add(what)
            parts = f"{own:.1f} | {with_child:.1f}" if with_child else "|"
            size = path.stat().st_size / 2**20
            print(f"| {name} | {size:.0f} | {max(own, with_child):.1f} | {parts} | {seconds:.0f} |", flush=True)
    if len(read) > 1:
        sys.exit(f"the formats gave different rows: {read}")


if __name__ == "__main__":
    main()
