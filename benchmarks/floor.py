"""The rate that a card could reach if only arithmetic and memory traffic counted. The defaults are an H100's."""

import heapq
from functools import partial

import numpy as np
import torch

FLOPS = 798e12  # a large bf16 matrix product, as measured on the card
BYTES_A_SECOND = 3.0e12  # a large copy, likewise


def copy_rate():
    """Bytes read and written a second, on this card."""
    source, target = torch.empty(2, 1 << 28, dtype=torch.int16, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for mark in (start, end):  # the first round warms up
        for _ in range(50):
            target.copy_(source)
        mark.record()
    end.synchronize()
    return 50 * 2 * source.nbytes / (start.elapsed_time(end) / 1000)


class Floor:
    """Vision and prefill at the arithmetic rate, and decoding steps at the memory rate. Reading keys is free."""

    def __init__(self, model, workload, records, patches_a_tubelet, tubelets, steps_a_write=1):
        self._steps = [record["generated_tokens"] - 1 for record in records]
        self._prompt_seconds = prompt_flops(model, workload, records, patches_a_tubelet, tubelets) / FLOPS
        self._step_bytes = partial(step_bytes, model, steps_a_write)

    def steady(self, rows_in_flight, rate=BYTES_A_SECOND):
        """Rows a second in an endless run, whose batch is always full."""
        decoding = np.mean(self._steps) / rows_in_flight * self._step_bytes(rows_in_flight)
        return 1 / (self._prompt_seconds + decoding / rate)

    def of_this_run(self, rows_in_flight, rate):
        """A row starts as soon as another ends. No length is foreseen, so the batch drains at the end."""
        free_from = [0] * rows_in_flight
        rows_by_step = np.zeros(sum(self._steps))
        for steps in self._steps:
            start = heapq.heapreplace(free_from, free_from[0] + steps)
            rows_by_step[start : start + steps] += 1
        decoding = self._step_bytes(rows_by_step[: max(free_from)]).sum() / len(self._steps)
        return 1 / (self._prompt_seconds + decoding / rate)


def weights_of(model):
    """The language model's layers': the dense ones, the routed experts', and the share of those that a token uses."""
    text, layers = model.config.text_config, model.language_model.model.layers
    expert_weights = sum(p.numel() for name, p in layers.named_parameters() if ".experts." in name)
    dense_weights = sum(p.numel() for p in layers.parameters()) - expert_weights
    return dense_weights, expert_weights, text.num_experts_per_tok / text.n_routed_experts


def prompt_flops(model, workload, records, patches_a_tubelet, tubelets):
    """For each row."""
    text, vision = model.config.text_config, model.config.vision_config
    dense_weights, expert_weights, chosen = weights_of(model)
    attention_width = text.layers_block_type.count("full_attention") * text.num_attention_heads * text.head_dim

    def mean(values):
        return sum(values) / len(records)

    suffix = mean(record["metadata"]["question_tokens"] for record in records)
    prefix = mean(record["prompt_tokens"] for record in records) - suffix

    tower = sum(p.numel() for p in model.vision_model.encoder.parameters())
    projector = sum(p.numel() for p in model.multi_modal_projector.parameters())
    tokens = patches_a_tubelet + vision.num_summary_tokens
    seeing = tubelets * (2 * tower * tokens + 4 * vision.num_hidden_layers * vision.hidden_size * tokens**2)
    seeing += tubelets * 2 * projector * patches_a_tubelet / 4
    questions = workload.questions * suffix
    reading = 2 * (dense_weights + chosen * expert_weights) * (prefix + questions)
    reading += attention_width * (2 * prefix**2 + 4 * prefix * questions)
    return (seeing + reading) / workload.questions


def step_bytes(model, steps_a_write, rows):
    """The weights that a step reads in bf16, and Mamba's float32 states, which it reads and may write."""
    text, (dense_weights, expert_weights, chosen) = model.config.text_config, weights_of(model)
    weights = dense_weights + (1 - (1 - chosen) ** rows) * expert_weights + model.language_model.lm_head.weight.numel()
    state = text.mamba_num_heads * text.mamba_head_dim * text.ssm_state_size
    return 2 * weights + rows * text.layers_block_type.count("linear_attention") * state * 4 * (1 + 1 / steps_a_write)
