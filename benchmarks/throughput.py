"""Rows a second of the real driver on one GPU, from mp4 files to predictions.jsonl, with the full-size model.

python benchmarks/throughput.py short
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import gpu_time
import torch
import transformers
from floor import BYTES_A_SECOND, Floor, copy_rate
from stand_in import TOY_CONFIG, RandomWeights, experts_hit, write_checkpoint
from workloads import WORKLOADS, write_eval, write_sources

from avlm.config.layers import Override
from avlm.console import silence
from avlm.data.dataset import Dataset
from avlm.engine.devices import as_model_inputs, inference
from avlm.engine.kernels.arguments import MOST_BACKLOG
from avlm.families.omni.prompts import OmniPrompter
from avlm.inference.common.run_inference import run_inference
from avlm.launch.cells import resolve_job
from avlm.media.reader import read_clip

GIB = 1 << 30
BASELINES = ("short", "tennis", "sparse")  # the workloads that plain and stock generate are timed on


class Bench:
    def __init__(self, folder, arguments, weights="bf16"):
        self.folder, self.arguments = folder, arguments
        self.loader, self._longest_answer = RandomWeights(weights), None

    def sources(self, workload):
        return write_sources(self.folder, 1 if self.arguments.toy else 12, workload.footage)

    def settings(self, workload, clips, questions=None, **changes):
        sizes = workload.checkpoint | ({"config": TOY_CONFIG, "patches": 16} if self.arguments.toy else {})
        if not (checkpoint := self.folder / "model").exists():
            write_checkpoint(checkpoint, layers=self.arguments.layers, **sizes)
        data = write_eval(self.folder / "eval", workload, self.sources(workload), clips, questions)
        values = {"model_path": checkpoint, "data_path": data, "base_output_dir": self.folder, **workload.settings}
        values |= dict(assignment.split("=", 1) for assignment in self.arguments.set) | changes
        return resolve_job(None, [Override(key, value, "benchmark") for key, value in values.items()])

    def run(self, workload, clips, questions=None, **changes):
        summary = run_inference(self.settings(workload, clips, questions, **changes), self.loader)
        if summary.failed_cells:
            raise SystemExit(str(summary.failed_cells))
        files = [run.predictions for run in summary.cells.values() or [summary]]
        records = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
        for record in records:
            if record["generated_tokens"] != record["metadata"]["answer_tokens"]:
                raise SystemExit(f"row {record['index']} has {record['generated_tokens']} tokens: {record['error']}")
        return summary, records

    def size_engine_for(self, workload):
        """An engine divides its memory by the longest answer of its first run."""
        if self._longest_answer != (longest := workload.settings.get("max_new_tokens")):
            self.loader.drop_engine()
        self._longest_answer = longest

    def smoke_test(self, workload):
        """The first run of a process: it makes the weights, and compiles the kernels unless they are cached."""
        seconds = self.run(workload, clips=16, questions=1)[0].seconds
        ready = seconds["warm_up"] + seconds["answer"] + seconds["merge"]
        print(f"load {seconds['load']:.1f} s; warm-up {seconds['warm_up']:.1f} s; loaded to 16 rows {ready:.1f} s")
        print(self.loader.engine.description)

    def fast(self, name, workload):
        self.size_engine_for(workload)
        self.run(replace(workload, answer_tokens=lambda _: 16), clips=2)  # the shapes of this workload
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        summary, records = self.run(workload, self.arguments.clips or workload.clips)
        phases = ", ".join(f"{phase} {summary.seconds[phase]:.1f} s" for phase in ("answer", "wait_for_clips", "merge"))
        clips, on_gpu = summary.rows // workload.questions, summary.clips_decoded_on_gpu
        prompt_tokens = sum(record["prompt_tokens"] for record in records) / len(records)
        print(
            f"{name}: fast {summary.rows_per_second:.1f} rows/s "
            f"({summary.rows} rows of {prompt_tokens:.0f} tokens; {phases})"
        )
        print(
            f"{name}: peak GPU memory {torch.cuda.max_memory_reserved() / GIB:.1f} GiB; "
            f"{summary.seconds['decode_in_workers'] / max(1, clips - on_gpu):.2f} s a clip in workers, with waits; "
            f"{on_gpu} of {clips} clips on NVDEC"
        )
        if not workload.cut_to and self.loader.weights == "bf16":
            self.floors(name, workload, records, summary.rows_per_second)
        return summary.rows_per_second

    def floors(self, name, workload, records, reached):
        processor = self.loader.processor
        frames = torch.zeros(
            len(records[0]["frame_indices"]), 3, workload.footage.height // 10, workload.footage.width // 10
        )
        _, tubelets, _, height, width = processor.video_processor(
            videos=[frames], return_tensors="pt"
        ).pixel_values_videos.shape
        work = (self.loader.model, workload, records, height * width // 256, tubelets)
        floor, with_backlogs = Floor(*work), Floor(*work, steps_a_write=MOST_BACKLOG + 1)
        print(f"{name}: floor {floor.steady(256):.1f} rows/s on an H100 with 256 rows at once")
        rows, rate = self.loader.engine.capacity.rows, copy_rate() if torch.cuda.is_available() else BYTES_A_SECOND
        floors = {
            "this run": floor.of_this_run(rows, rate),
            "this run with avlm's fewer writes of states": with_backlogs.of_this_run(rows, rate),
            "an endless run": floor.steady(rows, rate),
        }
        shares = "; ".join(f"{reached / own:.1%} of {own:.1f} for {kind}" for kind, own in floors.items())
        print(f"{name}: against the floor of {rows} rows at {rate / 1e12:.2f} TB/s, {shares}")

    def profile(self, name, workload):
        clips = max(2, (self.arguments.clips or workload.clips) // 2)
        job = self.settings(workload, clips)
        with gpu_time.recorder() as recording:
            run_inference(job, self.loader)
        gpu_time.show(name, recording, clips)

    def routing(self):
        self.loader.drop_engine()
        text = self.loader.model.config.text_config
        even = text.n_routed_experts * (1 - (1 - text.num_experts_per_tok / text.n_routed_experts) ** 24)
        print(
            f"a step of 24 rows uses {experts_hit(self.loader.model, 24):.0f} experts a layer; even routing, {even:.0f}"
        )

    def plain(self, name, workload):
        self.loader.drop_engine()
        self.run(workload, clips=1, questions=1, engine="plain", batch_size=None)
        questions = min(workload.questions, 4)
        summary, _ = self.run(workload, 8 // questions, questions, engine="plain", batch_size=None)
        # A sample pays for starting its first clip far more than a whole run does, so that wait is left out.
        rate = summary.rows / (summary.seconds["answer"] - summary.seconds["wait_for_clips"])
        print(f"{name}: plain {rate:.2f} rows/s ({summary.rows} rows)")

    def batched_generate(self, name, workload):
        """Stock `generate` on padded batches, with decoding and preprocessing free of charge."""
        self.loader.drop_engine()
        model, settings = self.loader.model, self.settings(workload, clips=1, questions=16).common
        prompter = OmniPrompter(settings, model, self.loader.processor, raw_frames=False)
        prompts = prompter.for_clips(read_clip(str(self.sources(workload)[0]), prompter.media_options))
        dataset = Dataset(settings.data, settings.view.preset)
        rates = {}
        for size in (2, 2, 4, 8, 16):  # the first also warms up
            rows = [dataset.row(index) for index in range(size)]
            tokens = [torch.from_numpy(prompts.prompt(row).request.tokens) for row in rows]
            padded = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_side="left")
            media = {key: value.expand(size, *value.shape[1:]) for key, value in prompts.media.items()}
            length = max(row.fields["metadata"]["answer_tokens"] for row in rows)
            try:
                with inference():
                    inputs = as_model_inputs(
                        {"input_ids": padded, "attention_mask": (padded != 0).long(), **media}, model
                    )
                    started = time.monotonic()
                    model.generate(**inputs, do_sample=False, max_new_tokens=length).cpu()
            except torch.OutOfMemoryError:
                break
            rates[size] = size / (time.monotonic() - started)
        dataset.close()
        print(
            f"{name}: stock generate " + ", ".join(f"{rate:.2f} rows/s at batch {size}" for size, rate in rates.items())
        )


def announce(is_toy):
    if not is_toy and not torch.cuda.is_available():
        raise SystemExit("the full-size model needs a GPU; --toy doesn't")
    silence()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")


def parse_arguments(description, options=()):
    """`options` are pairs of a flag and its settings."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--clips", type=int, help="instead of the workload's number")
    parser.add_argument("--layers", type=int, help="only the model's first layers, for a smaller card")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an avlm setting")
    for flag, settings in options:
        parser.add_argument(flag, **settings)
    parser.add_argument("--toy", action="store_true", help="a tiny model and short clips, to try this on a CPU")
    arguments = parser.parse_args()
    if len({str(WORKLOADS[name].checkpoint) for name in arguments.workloads}) > 1:
        parser.error("heavy has another checkpoint than the other workloads, so run it alone")
    announce(arguments.toy)
    return arguments


def main():
    options = {
        "--no-baselines": {"action": "store_true", "help": "skip plain and stock generate"},
        "--profile": {"action": "store_true", "help": "also list where the GPU's time goes"},
        "--weights": {"choices": ("bf16", "fp8", "nvfp4"), "default": "bf16", "help": "stored as in that release"},
    }
    arguments = parse_arguments(__doc__, options.items())
    workloads = {name: WORKLOADS[name] for name in arguments.workloads}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments, arguments.weights)
        bench.smoke_test(replace(WORKLOADS["short"], checkpoint=next(iter(workloads.values())).checkpoint))
        for name, workload in workloads.items():
            bench.fast(name, workload)
            if arguments.profile:
                bench.profile(name, workload)
        if not arguments.no_baselines and arguments.weights == "bf16":
            bench.routing()
            for name in [name for name in workloads if name in BASELINES]:
                bench.plain(name, workloads[name])
                bench.batched_generate(name, workloads[name])


if __name__ == "__main__":
    main()
