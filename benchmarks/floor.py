"""The rate that a card could reach if only arithmetic and memory traffic counted. The defaults are an H100's."""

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


def rows_per_second_floor(model, workload, records, patches_a_tubelet, tubelets, rows_in_flight, rate=BYTES_A_SECOND):
    """Vision, then prefill at the arithmetic rate, then decoding steps of a full batch at the memory rate."""
    text, vision = model.config.text_config, model.config.vision_config
    layers = model.language_model.model.layers
    expert_weights = sum(p.numel() for name, p in layers.named_parameters() if ".experts." in name)
    dense_weights = sum(p.numel() for p in layers.parameters()) - expert_weights
    chosen = text.num_experts_per_tok / text.n_routed_experts
    attention_width = text.layers_block_type.count("full_attention") * text.num_attention_heads * text.head_dim

    def mean(values):
        return sum(values) / len(records)

    suffix = mean(record["metadata"]["question_tokens"] for record in records)
    prefix = mean(record["prompt_tokens"] for record in records) - suffix
    steps = mean(record["generated_tokens"] - 1 for record in records)

    tower = sum(p.numel() for p in model.vision_model.encoder.parameters())
    projector = sum(p.numel() for p in model.multi_modal_projector.parameters())
    tokens = patches_a_tubelet + vision.num_summary_tokens
    seeing = tubelets * (2 * tower * tokens + 4 * vision.num_hidden_layers * vision.hidden_size * tokens**2)
    seeing += tubelets * 2 * projector * patches_a_tubelet / 4
    questions = workload.questions * suffix
    reading = 2 * (dense_weights + chosen * expert_weights) * (prefix + questions)
    reading += attention_width * (2 * prefix**2 + 4 * prefix * questions)

    experts_hit = 1 - (1 - chosen) ** rows_in_flight
    state = (
        text.layers_block_type.count("linear_attention")
        * text.mamba_num_heads
        * text.mamba_head_dim
        * text.ssm_state_size
    )
    step_bytes = 2 * (dense_weights + experts_hit * expert_weights + model.language_model.lm_head.weight.numel())
    step_bytes += rows_in_flight * state * 4 * 2
    decoding = workload.questions * steps / rows_in_flight * step_bytes
    return workload.questions / ((seeing + reading) / FLOPS + decoding / rate)
