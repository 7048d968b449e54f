"""Rows a second on the main workloads, in bf16 and FP8, beside vLLM on the same GPU.

python benchmarks/headline.py --vllm 'path/to/python'
"""

import argparse
import json
import shlex
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from throughput import Bench, announce  # isort: skip (it makes the checkout importable)
from workloads import WORKLOADS, write_eval

BESIDE_VLLM = ("short", "tennis", "sparse")


def measure(folder, arguments, weights, names):
    announce(arguments.toy)
    bench = Bench(folder, arguments, weights)
    bench.smoke_test(WORKLOADS[names[0]])
    rates = {name: bench.fast(name, WORKLOADS[name]) for name in names}
    for name in arguments.profile if weights == "bf16" else ():
        bench.profile(name, WORKLOADS[name])
    return rates


def measure_apart(*arguments):
    """In a process of its own, which leaves the GPU empty."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def measure_vllm(bench, command):
    """On questions and answers of the very same lengths."""
    lengths = {}
    for name in BESIDE_VLLM:
        workload, clips = WORKLOADS[name], defaultdict(list)
        rows = write_eval(bench.folder / "eval", workload, bench.sources(workload), workload.clips)
        for row in map(json.loads, rows.read_text().splitlines()):
            clip, counts = row["conversation"][0]["content"][0]["path"], row["metadata"]
            clips[clip].append([counts["question_tokens"], counts["answer_tokens"]])
        lengths[name] = list(clips.values())
    asked, rates = bench.folder / "lengths.json", bench.folder / "rates.json"
    asked.write_text(json.dumps(lengths))
    subprocess.run([*shlex.split(command), Path(__file__).with_name("vllm_omni.py"), asked, rates], check=True)
    return json.loads(rates.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", metavar="COMMAND", help="starts a Python that has vLLM 0.26")
    parser.add_argument("--profile", nargs="+", default=[], choices=BESIDE_VLLM, help="list where the GPU's time goes")
    parser.add_argument("--folder", type=Path, help="where the clips are kept, so that they are written only once")
    parser.add_argument("--toy", action="store_true", help="a tiny model and two short clips, to try this on a CPU")
    arguments = parser.parse_args()
    vars(arguments).update(layers=None, set=[], clips=2 if arguments.toy else None)

    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        rates = measure_apart(folder, arguments, "bf16", [*BESIDE_VLLM, "broadcast"])
        fp8 = measure_apart(folder, arguments, "fp8", ["tennis"])["tennis"]
        rival = measure_vllm(Bench(folder, arguments), arguments.vllm) if arguments.vllm else {}

    for name in BESIDE_VLLM:
        beside = f", {rates[name] / rival[name]:.2f} times vLLM's {rival[name]:.1f}" if rival else ""
        print(f"{name}: {rates[name]:.1f} rows/s{beside}")
    for name, rate in {"broadcast": rates["broadcast"], "tennis in FP8": fp8}.items():
        print(f"{name}: {rate:.1f} rows/s, {rate / rates['tennis']:.2f} times tennis")


if __name__ == "__main__":
    main()
