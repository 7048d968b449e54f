"""Rows a second over all cells of a sweep of adapters, against one adapter alone, with the full-size model on one GPU.

python benchmarks/sweep.py sparse tennis
"""

import tempfile
from pathlib import Path

from throughput import GIB, Bench, parse_arguments  # isort: skip (it makes the checkout importable)
import psutil
import torch
from stand_in import write_adapter
from workloads import WORKLOADS

ADAPTERS = 8


def compare(bench, name, adapters):
    workload = WORKLOADS[name]
    clips = bench.arguments.clips or workload.clips
    bench.run(workload, clips=2, adapter_path=adapters[0])  # the shapes of this workload
    before, _ = bench.run(workload, clips, adapter_path=adapters[0])
    sweep, _ = bench.run(workload, clips, vary={"adapter_path": adapters})
    changes = bench.loader.seconds_to_apply[1 - ADAPTERS :]
    memory = (
        f"GPU {torch.cuda.max_memory_reserved() / GIB:.1f} GiB, host {psutil.Process().memory_info().rss / GIB:.1f}"
    )
    after, _ = bench.run(workload, clips, adapter_path=adapters[0])
    alone = max(before.rows_per_second, after.rows_per_second)
    print(
        f"{name}: one adapter {before.rows_per_second:.1f} rows/s before the sweep, {after.rows_per_second:.1f} after"
    )
    print(
        f"{name}: {len(sweep.cells)} adapters {sweep.rows_per_second:.1f} rows/s, "
        f"{sweep.rows_per_second / alone:.2f} times the faster of those ({sweep.rows} rows; {memory})"
    )
    print(f"{name}: a change of adapter took {min(changes):.2f} to {max(changes):.2f} s")
    print(f"{name}: " + ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in sweep.seconds.items()), flush=True)


def main():
    arguments = parse_arguments(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        bench, first = Bench(Path(folder), arguments), WORKLOADS[arguments.workloads[0]]
        bench.smoke_test(first)
        steps = [Path(folder, f"epoch_0_step_{step}") for step in range(ADAPTERS)]
        adapters = [write_adapter(path, Path(folder, "model"), seed) for seed, path in enumerate(steps)]
        for name in arguments.workloads:
            compare(bench, name, adapters)


if __name__ == "__main__":
    main()
