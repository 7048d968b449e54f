"""Qwen-VL's rows a second on `fast` and on `plain`: the real driver, from mp4 files, with random weights.

python benchmarks/qwen.py                 Qwen2.5-VL-7B's and Qwen3-VL-8B's dimensions, on a GPU
python benchmarks/qwen.py --size small    models for a CPU, with the same clips and prompts
"""

import argparse
import gc
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import torch
from qwen_stand_in import KINDS, RandomWeights, write_checkpoint
from throughput import announce
from workloads import HD, Footage, Workload, between, write_eval, write_sources

from avlm.config.layers import Override
from avlm.inference.common.run_inference import run_inference
from avlm.launch.cells import resolve_job

ANSWER_TOKENS = 16
WORKLOAD = Workload(8, between(40, 79), between(ANSWER_TOKENS, ANSWER_TOKENS), clips=12)
SECONDS, FRAME_PIXELS = 12, 360 * 420  # at 2 frames a second
LIMITS = {
    "qwen2_5_vl": {"size": {"shortest_edge": 4096, "longest_edge": FRAME_PIXELS}},
    "qwen3_vl": {"size": {"shortest_edge": 4096, "longest_edge": FRAME_PIXELS * 2 * SECONDS}},  # of all frames
}


def compare(kind, folder, sources, arguments):
    checkpoint, loader = write_checkpoint(folder / "model", kind, arguments.size), RandomWeights()

    def run(engine, clips, questions=None):
        values = {
            "model_name": "qwen_vl",
            "model_path": checkpoint,
            "data_path": write_eval(folder / "eval", WORKLOAD, sources, clips, questions),
            "base_output_dir": tempfile.mkdtemp(dir=folder),
            "engine": engine,
            "max_new_tokens": ANSWER_TOKENS,
            "processor_kwargs": LIMITS[kind] | {"cap_pixels_per_frame": False},
        }
        summary = run_inference(resolve_job(None, [Override(*pair, "benchmark") for pair in values.items()]), loader)
        records = [json.loads(line) for line in summary.predictions.read_bytes().splitlines()]
        for record in records:
            if record["generated_tokens"] != ANSWER_TOKENS:
                raise SystemExit(f"row {record['index']} has {record['generated_tokens']} tokens: {record['error']}")
        return summary, sum(record["prompt_tokens"] for record in records) / len(records)

    if arguments.size == "full":  # a GPU loads its kernels in the first runs
        run("fast", clips=1, questions=2)
        run("plain", clips=1, questions=1)
    fast, prompt_tokens = run("fast", arguments.clips)
    plain, _ = run("plain", clips=1)
    # One clip pays for its start far more than a whole run does, so plain's wait is left out. Fast's is not.
    plain_rate = plain.rows / (plain.seconds["answer"] - plain.seconds["wait_for_clips"])
    print(
        f"{kind}, {loader.model.num_parameters() / 1e6:,.0f} M weights, prompts of {prompt_tokens:,.0f} tokens: "
        f"fast {fast.rows_per_second:.2f} rows/s ({fast.rows} rows in {fast.seconds['answer']:.1f} s, "
        f"{fast.seconds['wait_for_clips']:.1f} s of it waiting for clips), plain {plain_rate:.2f} rows/s "
        f"({plain.rows} rows), {fast.rows_per_second / plain_rate:.1f} times faster",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=("full", "small", "toy"), default="full")
    parser.add_argument("--toy", dest="size", action="store_const", const="toy", help="only shows that this runs")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--clips", type=int, default=WORKLOAD.clips, help="for fast; plain gets one")
    arguments = parser.parse_args()
    announce(is_toy=arguments.size != "full")
    with tempfile.TemporaryDirectory() as name:
        footage = (1, Footage(192, 128, 4, "1M")) if arguments.size == "toy" else (SECONDS, HD)
        sources = write_sources(Path(name), *footage)
        for kind in arguments.kinds:
            compare(kind, Path(name, kind), sources, arguments)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
