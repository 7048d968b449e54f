"""The driver alone, with a model that costs nothing or just sleeps.

python benchmarks/driver_speed.py scale      a million rows on 40,000 clips: plan, journal, merge and resume
python benchmarks/driver_speed.py balance    two ranks under torchrun, one of them 10 times slower
"""

import argparse
import io
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from avlm.config.layers import Override
from avlm.config.resolve import resolve_spec
from avlm.console import silence
from avlm.engine.jobs import Outcome, Request, Sampling
from avlm.families.loaded import LoadedModel
from avlm.families.prompter import Prompt
from avlm.inference.common.run_inference import run_inference
from avlm.media.clip import MediaOptions
from avlm.runs.job import JobSpec

ROWS_A_CLIP = 25
SLOWDOWN = 10
QUESTION = "Who served and who won this point? " + "(A) The player in the white shirt served and won.\n" * 9


class InstantModel:
    """Prompter and engine in one."""

    description = "instant"

    def __init__(self, spec, seconds_a_row):
        self.spec, self.lock = spec, threading.Lock()
        self.media: dict = {}
        self.media_options = MediaOptions.of(spec.view, sampling_rate=None)
        self._seconds_a_row, self._tokens = seconds_a_row, np.arange(3600)

    def for_clips(self, *clips):
        return self

    def prompt(self, row):
        return Prompt(Request(row.index, self._tokens, 0, Sampling(12), bool), row.messages())

    def text(self, tokens):
        return "(A) The player in the white shirt served and won."

    def answer(self, feed):
        while job := feed.take(wait=True):
            if self._seconds_a_row:
                time.sleep(self._seconds_a_row * len(job.requests))
            yield from (Outcome(request.key, [1] * 12, "stop") for request in job.requests)


def write_eval(folder, clips):
    """The clips are one-pixel pictures, which still go through the decode workers. The rows are shuffled."""
    for name in ("config.json", "tokenizer.json", "preprocessor_config.json"):
        (folder / name).write_text("{}")
    save_file({}, folder / "model.safetensors")
    Image.new("RGB", (1, 1)).save(picture := io.BytesIO(), "PNG")
    (folder / "clips").mkdir()
    for clip in range(clips):
        (folder / f"clips/{clip}.png").write_bytes(picture.getvalue())
    order = list(range(clips)) * ROWS_A_CLIP
    random.Random(0).shuffle(order)
    with (folder / "rows.jsonl").open("w") as file:
        for number, clip in enumerate(order):
            question = [{"type": "video", "path": f"clips/{clip}.png"}, {"type": "text", "text": QUESTION}]
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "(A) The player"}]
            file.write(
                json.dumps({"id": number, "class": "winner", "evaluation_type": "mcq", "conversation": turns}) + "\n"
            )


def be_a_rank(folder, seconds_a_row):
    silence()
    rank = int(os.environ.get("RANK", 0))
    values = {
        "model_path": folder,
        "data_path": folder / "rows.jsonl",
        "base_output_dir": folder,
        "resume": True,
        "device": "cpu",
        "decode_workers": 1 if seconds_a_row else 2,  # as a slow model on a CPU would have, and as a GPU has at least
    }
    spec = resolve_spec(None, [Override(key, value, "benchmark") for key, value in values.items()])
    model: Any = InstantModel(spec, seconds_a_row * (SLOWDOWN if rank == 1 else 1))
    summary = run_inference(JobSpec.of(spec), lambda *_: LoadedModel(model, lambda: model))
    if rank == 0:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(json.dumps({**summary.seconds, "answered": summary.answered, "peak": peak}))


def launch(folder, clips, ranks=1, seconds_a_row=0):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [
        sys.executable,
        *torchrun * (ranks > 1),
        __file__,
        "rank",
        f"--folder={folder}",
        f"--sleep={seconds_a_row}",
    ]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if result["answered"] != clips * ROWS_A_CLIP:
        raise SystemExit(f"only {result['answered']} rows were answered")
    return result


def scale(sizes):
    print("rows       plan s  answer s  merge s  rows/s answering  rows/s with merge  resume: plan s  peak GB")
    for clips in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_eval(Path(folder), clips)
            first = launch(folder, clips)
            journal = Path(folder, "infer/rank_results/rank_0.jsonl")
            os.truncate(journal, journal.stat().st_size * 9 // 10)
            resumed = launch(folder, clips)
        rows = first["answered"]
        plan, answer, merge, peak = first["plan"], first["answer"], first["merge"], max(first["peak"], resumed["peak"])
        print(
            f"{rows:<10,} {plan:6.1f} {answer:9.1f} {merge:8.1f} {rows / answer:17,.0f} "
            f"{rows / (answer + merge):18,.0f} {resumed['plan']:15.1f} {peak:8.2f}"
        )


def balance(clips, seconds_a_row=0.004):
    with tempfile.TemporaryDirectory() as folder:
        write_eval(Path(folder), clips)
        seconds = launch(folder, clips, ranks=2, seconds_a_row=seconds_a_row)["answer"]
    ideal = clips * ROWS_A_CLIP * seconds_a_row / (1 + 1 / SLOWDOWN)
    print(f"{clips} clips took {seconds:.1f} s, {seconds / ideal - 1:.1%} over the ideal split's {ideal:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["scale", "balance", "rank"])
    parser.add_argument("--clips", type=int, nargs="+", help="instead of 4,000, 16,000 and 40,000, or 200 for balance")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--sleep", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.benchmark == "rank":
        be_a_rank(arguments.folder, arguments.sleep)
    elif arguments.benchmark == "scale":
        scale(arguments.clips or [4_000, 16_000, 40_000])
    else:
        for clips in arguments.clips or [200]:
            balance(clips)
