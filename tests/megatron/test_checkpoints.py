"""Checkpoints beyond the fixtures, and those that must be refused on all ranks at once."""

import shutil

import pytest

from avlm.checkpoints.megatron.index import read_iteration
from tests.checkpoints.test_megatron import edit_run_config
from tests.megatron.conftest import BASE, ITERATION
from tests.megatron.runs import EP, TOLERANCE, TP, largest_gap, with_bridge


def test_what_only_served_training_is_turned_off(new_run, tiny, tmp_path):
    base = shutil.copytree(tiny / "megatron" / BASE / ITERATION, tmp_path / "base")
    training = {
        **dict.fromkeys(("sequence_parallel", "tp_comm_overlap", "gradient_accumulation_fusion"), True),
        **dict.fromkeys(("pipeline_model_parallel_size", "context_parallel_size"), 2),
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
        "moe_expert_capacity_factor": 0.5,
        "moe_pad_expert_input_to_capacity": True,
        "moe_token_dispatcher_type": "flex",
        **dict.fromkeys(("moe_permute_fusion", "moe_router_fusion", "flash_decode"), True),
        "radio_interpolate_only_cpe": True,
        "hidden_dropout": 0.5,
        "moe_input_jitter_eps": 0.5,
        "moe_router_force_biased": 1.0,
        "fp8": "hybrid",
        **dict.fromkeys(("fp8_param", "moe_router_padding_for_fp8", "moe_router_force_load_balancing"), True),
        **dict.fromkeys(("init_model_with_meta_device", "use_cpu_initialization"), True),
    }
    values = {"base": edit_run_config(base, "model", **training), "adapter": "b08_dist_loraall_tp2ep2etp1"}
    run = new_run("megatron", **values).on_megatron(2, **{TP: 2, EP: 2})
    assert largest_gap(run, new_run("fast", **values).on_the_fast_engine()) < TOLERANCE


def test_the_newer_kind_of_model_config(new_run, tiny, tmp_path):
    base = shutil.copytree(tiny / "megatron/b08_fsdp_base_tp2ep1etp1" / ITERATION, tmp_path / "base")
    with_bridge("writing.describe_by_builder", base, tiny / "published")
    assert "_builder_" in (base / "run_config.yaml").read_text()
    run = new_run("megatron", base, "b08_dist_loraall_tp2ep2etp1").on_megatron(2, **{EP: 2})
    assert largest_gap(run, new_run("fast", base, "b08_dist_loraall_tp2ep2etp1").on_the_fast_engine()) < TOLERANCE


@pytest.mark.parametrize(
    ("adapter", "peft", "split", "message"),
    [
        ("b08_dist_loraall_tp2ep2etp1", {"dim": 8}, {TP: 2}, "model needs [8, 32]"),
        ("b08_dist_loraall_tp2ep2etp1", {"target_modules": ["linear_qkv"]}, {TP: 2}, "has no place for"),
        (
            "b05_fsdp_lora_tp2ep2etp1",
            {"target_modules": ["linear_qkv"]},
            {EP: 2},
            "lacks model.module.llava_model.vision",
        ),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(new_run, tiny, tmp_path, adapter, peft, split, message):
    folder = shutil.copytree(tiny / "megatron" / adapter / ITERATION, tmp_path / "adapter")
    edit_run_config(folder, "peft", **peft)
    assert message in new_run("megatron", adapter=folder).refusal(2, **split)


def test_a_config_that_megatron_rejects_is_refused(new_run, tiny, tmp_path):
    base = shutil.copytree(tiny / "megatron" / BASE / ITERATION, tmp_path / "base")
    edit_run_config(base, "model", dynamic_resolution=False)
    assert "only supports dynamic_resolution" in new_run("megatron", base).refusal(2, **{TP: 2})


def test_a_damaged_tensor_that_one_rank_reads_is_refused_by_all(new_run, tiny, tmp_path):
    base = shutil.copytree(tiny / "megatron/b08_fsdp_base_tp1ep2etp1_master" / ITERATION, tmp_path / "base")
    (chunk,) = next(entry for key, entry in read_iteration(base).weights.items() if key.endswith("fc1.weight3")).chunks
    with chunk.path.open("r+b") as file:
        file.seek(chunk.span.start)
        file.write(bytes(len(chunk.span)))
    assert "Megatron can't read" in new_run("megatron", base).refusal(2, **{EP: 2})
