"""Rows a second of vLLM 0.26 at its best on one GPU: its engine driven by hand, with decoding and preprocessing free.

python benchmarks/vllm_omni.py rows.json rates.json

It needs a Python that has vLLM, and not avlm. rows.json gives each workload's clips, and for each row of a clip the
tokens of its question and of its answer: {"short": [[[59, 16], [71, 16]], [[40, 16], [62, 16]]]}. Every clip is 24
frames of 720p with 12 s of sound. rates.json is written after each workload: {"short": 82.7}.
"""

import argparse
import itertools
import json
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import mean

os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")

import numpy as np
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm_stand_in import CONFIG, LOAD_FORMAT, SPECIAL_TOKENS, use_tuned_experts, write_checkpoint

START = "<|im_start|>user\n<video>\n<so_embedding>\n"
END = "<|im_end|>\n<|im_start|>assistant\n<think></think>"
WORD_IDS = range(max(SPECIAL_TOKENS) + 1, CONFIG["text_config"]["vocab_size"])
MATCH_UNIT = 16  # without it, Mamba's state is reused only at multiples of about 2,000 tokens
# Of vLLM's cache. Mamba's state takes four blocks, and is copied once as a prompt ends. Keys take one or two.
BLOCKS_A_ROW, BLOCKS_A_CLIP = 9, 10
MOST_CLIPS = 64


def best_options():
    """Asynchronous scheduling and the `align` mode of Mamba's cache are vLLM's own choice for this model."""
    is_roomy = current_platform.get_device_total_memory() > 100 << 30
    return {
        "load_format": LOAD_FORMAT,
        "trust_remote_code": True,
        "max_model_len": 4608,
        "max_num_seqs": 512 if is_roomy else 256,
        "max_num_batched_tokens": 32768 if is_roomy else 16384,  # also the size of the encoders' cache
        "gpu_memory_utilization": 0.9 if is_roomy else 0.96,  # the towers work in what is left
        "skip_mm_profiling": True,
        "enable_prefix_caching": True,
        "prefix_match_unit": MATCH_UNIT,
        "mamba_ssm_cache_dtype": "float32",
        "mm_processor_cache_gb": 24,
        "limit_mm_per_prompt": {"video": 1, "audio": 1, "image": 0},
        "moe_backend": "triton",
        "compilation_config": {"cudagraph_capture_sizes": [16, 32, 48, 64, 80, 96, 128, 192, 256, 320, 384, 448, 512]},
    }


def answer_of(tokens):
    """A high temperature feeds rows random tokens, as throughput.py does."""
    final = RequestOutputKind.FINAL_ONLY
    return SamplingParams(temperature=2, max_tokens=tokens, ignore_eos=True, detokenize=False, output_kind=final)


class Driver:
    """One clip is preprocessed, and sent under a new name each time, so that vLLM shares nothing between clips."""

    def __init__(self, llm):
        self.llm, self.engine = llm, llm.llm_engine
        self.names, self.draw = map(str, itertools.count()), random.Random(0)
        noise, indices = np.random.default_rng(0), np.linspace(0, 359, 24).round().astype(int).tolist()
        metadata = {"fps": 30, "duration": 12, "total_num_frames": 360, "frames_indices": indices}
        metadata |= {"do_sample_frames": False, "video_backend": "opencv"}
        media = {
            "video": [(noise.integers(0, 255, (24, 720, 1280, 3), np.uint8), metadata)],
            "audio": [(noise.normal(0, 0.1, 12 * 16000).astype("f4"), 16000)],
        }
        self.prefix = llm._preprocess_cmpl_one({"prompt": START, "multi_modal_data": media})
        # The luckiest length, at which all of the prefix can be reused. It takes one token more.
        self.prefix["prompt_token_ids"] += self.words(-len(self.prefix["prompt_token_ids"]) % MATCH_UNIT)
        self.end = llm.get_tokenizer().encode(END, add_special_tokens=False)

    def words(self, count):
        return self.draw.choices(WORD_IDS, k=count)

    def requests(self, rows):
        """A clip's first request, which carries its media, and those that must wait for it.

        vLLM keeps Mamba's state only where a prompt ends, so media that rows share is first sent alone.
        """
        name = next(self.names)
        clip = self.prefix | {"mm_hashes": {kind: [kind + name] for kind in ("video", "audio")}}
        tokens, known = clip["prompt_token_ids"], {"mm_kwargs": {"video": [None], "audio": [None]}}
        asked = [
            (clip | {"prompt_token_ids": tokens + self.words(question) + self.end}, answer_of(answer))
            for question, answer in rows
        ]
        if len(asked) == 1:
            return asked[0], []
        return (clip, answer_of(1)), [(prompt | known, answer) for prompt, answer in asked]

    def clips_that_fit(self, clips):
        config, rows = self.engine.vllm_config, max(map(len, clips))
        by_memory = round(config.cache_config.num_gpu_blocks / (rows * BLOCKS_A_ROW + BLOCKS_A_CLIP))
        return max(1, min(by_memory, config.scheduler_config.max_num_seqs // rows, MOST_CLIPS))

    def run(self, clips, most_open, seconds):
        """The rows' outputs and the time they took. No clip is opened after `seconds`."""
        waiting, held, unanswered = [self.requests(rows) for rows in reversed(clips)], {}, 0
        outputs: list = []

        def send(request):
            self.engine.add_request(name := next(self.names), *request)
            return name

        started = time.monotonic()
        while True:
            while waiting and unanswered < most_open * len(clips[0]) and time.monotonic() - started < seconds:
                first, later = waiting.pop()
                held[send(first)] = later
                unanswered += len(later) or 1
            if not unanswered:
                return outputs, time.monotonic() - started
            for output in self.engine.step():
                if later := held.pop(output.request_id, None):
                    for request in later:
                        send(request)
                else:
                    outputs.append(output)
                    unanswered -= 1

    def warm_up(self, workloads):
        """Triton compiles the experts' kernel anew for each size of tile, and for an odd number of tokens."""
        for size in (768, 1536, 2048):
            for lengths in ([size], [3, size]):
                prompts = [{"prompt_token_ids": self.words(length)} for length in lengths]
                self.llm.generate(prompts, answer_of(8), use_tqdm=False)
        for clips in workloads.values():
            few = min(8, self.clips_that_fit(clips))
            self.run(clips[: few + 2], few, seconds=60)

    def measure(self, name, clips, seconds):
        """With too many clips open, their prefixes fall out of the cache, and then fewer are tried."""
        rates, most_open, prefix = [], self.clips_that_fit(clips), len(self.prefix["prompt_token_ids"])
        while True:
            outputs, took = self.run(clips, most_open, seconds)
            rates.append(len(outputs) / took)
            cached = mean(output.num_cached_tokens or 0 for output in outputs)
            print(
                f"{name}: vLLM {rates[-1]:.1f} rows/s ({len(outputs)} rows in {took:.1f} s, {most_open} clips open; "
                f"tokens a row: {mean(len(output.prompt_token_ids) for output in outputs):.0f} of prompt, "
                f"{cached:.0f} cached, {mean(len(output.outputs[0].token_ids) for output in outputs):.0f} of answer)",
                flush=True,
            )
            if len(clips[0]) == 1 or cached > 0.997 * prefix or most_open == 1:
                return max(rates)
            most_open = most_open * 3 // 4


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("rates", type=Path)
    parser.add_argument("--seconds", type=float, default=16, help="a workload opens no clip after so long")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="other arguments of vllm.LLM")
    arguments, started = parser.parse_args(), time.monotonic()
    workloads, rates = json.loads(arguments.rows.read_text()), {}
    options = best_options() | arguments.options
    print(current_platform.get_device_name(), options, flush=True)

    with tempfile.TemporaryDirectory() as folder:
        use_tuned_experts(Path(folder))
        # Always in one place, as vLLM finds what it has compiled by the model's path.
        driver = Driver(LLM(str(write_checkpoint(Path(tempfile.gettempdir()) / "vllm-omni")), **options))
        print(f"vLLM started in {time.monotonic() - started:.0f} s", flush=True)
        driver.warm_up(workloads)
        print(f"vLLM is warm after {time.monotonic() - started:.0f} s", flush=True)
        for name, clips in workloads.items():
            rates[name] = driver.measure(name, clips, arguments.seconds)
            arguments.rates.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
