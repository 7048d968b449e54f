"""A checkpoint of the real width and depth, with Bridge's own towers. It has fewer experts and a small vocabulary."""

import json
import os
import re
import shutil

import pytest
from transformers.models import nemotron_h_omni as omni

from avlm.config.resolve import CHECKOUT_ROOT
from tests.checkpoints.helpers import edit_json
from tests.checkpoints.test_megatron import edit_run_config
from tests.megatron.conftest import BASE, ITERATION
from tests.megatron.runs import DEVICE, Run, on_ranks, with_bridge
from tests.support import tiny_omni
from tests.support.inputs import hf_row, write_clip, write_rows

EXPERTS = 16
LETTERS = {"linear_attention": "M", "moe": "E", "full_attention": "*"}


def megatrons_sizes(config):
    text, sound = config["text_config"], config["audio_config"]
    return {
        "hybrid_layer_pattern": "".join(map(LETTERS.get, text["layers_block_type"])),
        "num_layers": len(text["layers_block_type"]),
        **{key: text[key] for key in ("hidden_size", "num_attention_heads", "mamba_num_heads", "mamba_head_dim")},
        "vocab_size": text["vocab_size"],
        "kv_channels": text["head_dim"],
        "mamba_state_dim": text["ssm_state_size"],
        "mamba_num_groups": text["n_groups"],
        "num_moe_experts": text["n_routed_experts"],
        "moe_router_topk": text["num_experts_per_tok"],
        **dict.fromkeys(("ffn_hidden_size", "moe_ffn_hidden_size"), text["moe_intermediate_size"]),
        "moe_shared_expert_intermediate_size": text["moe_shared_expert_intermediate_size"],
        "vision_proj_ffn_hidden_size": config["projector_hidden_size"],
        "image_token_index": config["image_token_id"],
        "sound_context_token_id": config["audio_token_id"],
        "sound_config": sound,
        "sound_hidden_size": sound["hidden_size"],
        "sound_projection_hidden_size": sound["projection_hidden_size"],
        **dict.fromkeys(("tensor_model_parallel_size", "expert_tensor_parallel_size"), 1),
    }


def link_weights(source, target):
    (os.symlink if source.endswith(".distcp") else shutil.copy)(source, target)


@pytest.fixture(scope="module")
def run(gpu, tiny, tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("real-size"), tiny_omni.make_config()
    config = json.loads((CHECKOUT_ROOT / "benchmarks/omni-full-config.json").read_text())
    config |= {"image_token_id": small.image_token_id, "audio_token_id": small.audio_token_id}
    config["text_config"] |= {
        "vocab_size": small.text_config.vocab_size,
        "eos_token_id": 0,
        "n_routed_experts": EXPERTS,
    }
    like = tiny / "megatron" / BASE / ITERATION
    on_ranks(1, "writing.write_random_base", folder / ITERATION, like, megatrons_sizes(config))
    omni.NemotronH_Omni_Reasoning_V3_Config(**config).save_pretrained(folder / "hf")
    tiny_omni.make_processor(patches=1024).save_pretrained(folder / "hf")

    clips = [write_clip(folder / f"{n}.mp4", frames, sound=n != 1, seed=n) for n, frames in enumerate((120, 45, 20))]
    rows = [hf_row(clip, question) for clip in clips for question in ("Who served?", "Sum up the rally.")]
    values = {
        "model_path": folder / ITERATION,
        "hf_model_path": folder / "hf",
        "data_path": write_rows(folder / "rows.jsonl", rows),
        "max_new_tokens": 32,
        "batch_size": 8,
        "device": DEVICE,
    }
    yield Run(folder / "run", values)
    shutil.rmtree(folder)  # 13 GB


@pytest.mark.parametrize(
    ("reference", "dtype"), [("megatron", "bfloat16"), ("megatron", "float32"), ("plain", "bfloat16")]
)
def test_the_fast_engine_agrees(run, reference, dtype):
    status, printed = with_bridge("runs.check_against", reference, run.options(dtype=dtype))
    print(printed)
    assert (status, "the engines agree" in printed) == (0, True)


def test_with_the_same_gelu_and_no_choice_of_experts_only_rounding_is_left(run, tmp_path):
    """Among a prompt's many choices of experts, even float32's rounding decides one now and then."""
    described = shutil.copytree(run.values["hf_model_path"], tmp_path / "hf")
    edit_json(described / "config.json", lambda config: config["vision_config"].update(hidden_act="gelu_pytorch_tanh"))
    edit_json(described / "config.json", lambda config: config["text_config"].update(num_experts_per_tok=EXPERTS))
    base = shutil.copytree(run.values["model_path"], tmp_path / "base", copy_function=link_weights)
    edit_run_config(base, "model", moe_router_topk=EXPERTS)

    options = run.options(dtype="float32", model_path=base, hf_model_path=described)
    _, printed = with_bridge("runs.check_against", "megatron", options)
    print(printed)
    assert float(re.search(r"worst row's distance +([^,]+)", printed)[1]) < 2e-5
