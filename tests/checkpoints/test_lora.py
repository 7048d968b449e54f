"""Merged adapters against live ones."""

import copy
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from avlm.checkpoints.lora import read_adapter
from avlm.checkpoints.weight_map import WeightMap
from avlm.errors import RefusedError
from avlm.families.switch import Adapter, WeightSwitch
from tests.checkpoints.helpers import (
    IN_PROJ,
    assert_same_weights,
    edit_json,
    edit_tensors,
    fast_answers,
    load,
    logit_gap,
    low_rank,
    save_adapter,
)
from tests.support.tiny_omni import make_model, save_native

LANGUAGE = r"language_model\..*\.(q_proj|v_proj|o_proj|in_proj|shared_experts\.(up|down)_proj)"
EXPERTS = ["experts.up_proj", "experts.down_proj"]
PEFT_OPTIONS = {
    "plain": {},
    "rsLoRA": {"use_rslora": True},
    "patterns": {"rank_pattern": {"in_proj": 2, r"layers\.2\..*q_proj": 6}, "alpha_pattern": {"o_proj": 3}},
    "DoRA": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head", "multi_modal_projector", "norm_f"]},
    "all-linear": {"target_modules": "all-linear"},
    "all-linear DoRA with biases": {"target_modules": "all-linear", "use_dora": True, "bias": "all"},
    "both expert matrices": {"target_parameters": EXPERTS},
    "both expert matrices, reversed": {"target_parameters": EXPERTS[::-1], "alpha_pattern": {"experts.up_proj": 3}},
    "one expert matrix": {"target_modules": [], "target_parameters": ["layers.1.mixer.experts.down_proj"]},
    "router": {"target_modules": [], "target_parameters": ["gate.weight"]},
    "embeddings": {"target_modules": r"language_model\.(model\.embeddings|lm_head)"},
    "embeddings DoRA": {"target_modules": r"language_model\.model\.embeddings", "use_dora": True},
    "convolution": {"target_modules": ["pointwise_conv1"]},
}


def train_with_peft(model, folder, **options):
    """The model with its adapter live. Noise stands in for training."""
    torch.manual_seed(0)
    live = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": LANGUAGE} | options)
    )
    with torch.no_grad():
        for parameter in live.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    live.save_pretrained(folder, save_embedding_layers="embeddings" in str(options.get("target_modules")))
    return live.eval()


@pytest.mark.parametrize("options", PEFT_OPTIONS.values(), ids=PEFT_OPTIONS)
def test_merged_logits_equal_pefts_live_adapter(published, original, processor, tmp_path, options):
    live = train_with_peft(make_model(), tmp_path, **options)
    answers = fast_answers(load(published, adapter_path=tmp_path))

    assert logit_gap(answers, live, processor) < 1e-4
    assert logit_gap(answers, original, processor) > 1e-3


def test_square_expert_matrices_are_told_apart(processor, tmp_path):
    base = save_native(tmp_path / "base", make_model(moe_intermediate_size=32))
    live = train_with_peft(make_model(moe_intermediate_size=32), tmp_path / "lora", target_parameters=EXPERTS)
    assert logit_gap(fast_answers(load(base, adapter_path=tmp_path / "lora")), live, processor) < 1e-4


def test_transposed_expert_factors_are_not_merged_into_the_other_matrix(native, tmp_path):
    factors = {"language_model.model.layers.1.mixer.experts": low_rank((32, 24), rank=4 * 6)}
    folder = save_adapter(tmp_path / "lora", factors, target_parameters=["experts.up_proj"])
    with pytest.raises(RefusedError, match=r"experts\.up_proj has the shape \[6, 32, 24\]"):
        load(native, adapter_path=folder)


def test_an_automodel_adapter_equals_its_live_branches(native, processor, tmp_path):
    """Its names are a mixture of the hub's, transformers' and its own."""
    layer, block = "language_model.model.layers", "vision_model.encoder.layer.1.attention"
    modules = {
        f"{layer}.0.mixer.in_proj": [f"{layer}.0.mixer.in_proj"],
        "language_model.backbone.layers.2.mixer.k_proj": [f"{layer}.2.mixer.k_proj"],
        f"{layer}.1.mixer.shared_experts.down_proj": [f"{layer}.1.mixer.shared_experts.down_proj"],
        "vision_model.radio_model.model.blocks.1.attn.qkv": [f"{block}.{part}_proj" for part in "qkv"],
        "vision_projector.linear1": ["multi_modal_projector.linear_1"],
        "mlp1.3": ["multi_modal_projector.linear_2"],
        "sound_encoder.layers.0.self_attn.v_proj": ["audio_tower.layers.0.self_attn.v_proj"],
    }
    live, factors = make_model(), {}
    for seed, (stored, names) in enumerate(modules.items()):
        linears = [live.get_submodule(name) for name in names]
        a, b = factors[stored] = low_rank((len(names) * linears[0].out_features, linears[0].in_features), seed=seed)
        for linear, rows in zip(linears, b.chunk(len(names)), strict=True):
            linear.register_forward_hook(lambda _, inputs, output, a=a, b=rows: output + 2 * inputs[0] @ a.T @ b.T)
    save_adapter(tmp_path / "epoch_0_step_9/model", factors)
    (tmp_path / "LATEST").symlink_to("epoch_0_step_9")

    for path in (tmp_path, tmp_path / "epoch_0_step_9", tmp_path / "epoch_0_step_9/model"):
        assert logit_gap(fast_answers(load(native, adapter_path=path)), live, processor) < 1e-4


def test_the_sum_is_rounded_once(own_copy, adapter):
    name = f"{IN_PROJ}.weight"
    edit_tensors(own_copy / "model.safetensors", lambda tensors: tensors.update({name: tensors[name] * 1.001}))
    weight = load_file(own_copy / "model.safetensors")[name]
    a, b = low_rank(weight.shape)
    delta = 2 * (b @ a)

    merged = load(own_copy, adapter_path=adapter, dtype="bf16").model.get_parameter(name.replace("backbone", "model"))
    assert merged.equal((weight + delta).bfloat16())
    assert not merged.equal((weight + delta.bfloat16()).bfloat16())
    assert not merged.equal((weight.bfloat16() + delta).bfloat16())


A, B = (f"base_model.model.{IN_PROJ}.lora_{part}.weight" for part in "AB")


def rename_both(old, new):
    return lambda tensors: tensors.update({key.replace(old, new): tensors.pop(key) for key in (A, B)})


@pytest.mark.parametrize(
    "change, message",
    [
        (rename_both("language_model.", "thinker."), r"no place for .*thinker\.backbone"),
        (lambda tensors: tensors.update({"extra.weight": torch.ones(1)}), r"no place for .*extra\.weight"),
        (lambda tensors: tensors.pop(B), r"lacks \S+in_proj\.lora_B"),
        (lambda tensors: tensors.update({B: tensors[B][:-1]}), r"in_proj\.weight has the shape"),
        (lambda tensors: tensors.update({A: tensors[A][:2], B: tensors[B][:, :2]}), "says rank 4"),
        (lambda tensors: tensors.update({k.replace("backbone", "model"): tensors[k] + 1 for k in (A, B)}), "twice"),
        (lambda tensors: tensors.clear(), "holds no tensors"),
    ],
    ids=["prefix", "stray", "half", "shape", "rank", "twice", "empty"],
)
def test_an_adapter_that_does_not_fit_is_refused(native, adapter, change, message):
    edit_tensors(adapter / "adapter_model.safetensors", change)
    with pytest.raises(RefusedError, match=message):
        load(native, adapter_path=adapter)


@pytest.mark.parametrize(
    "option, message",
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = pissa"),
        ({"lora_bias": True}, "lora_bias"),
        ({"lora_alpha": None}, "lacks a number for lora_alpha"),
        ({"use_dora": True}, "lora_magnitude"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
    ],
)
def test_an_adapter_that_is_not_a_known_sum_is_refused(native, adapter, option, message):
    edit_json(adapter / "adapter_config.json", lambda config: config.update(option))
    with pytest.raises(RefusedError, match=message):
        load(native, adapter_path=adapter)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_merging_into_tied_weights_changes_only_the_adapted_side(tmp_path, options):
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    ).eval()
    live, tokens = train_with_peft(copy.deepcopy(model), tmp_path, **options), torch.arange(20)[None]
    assert (model(tokens).logits - live(tokens).logits).abs().max() > 1e-2

    adapter = Adapter("tied", lambda: read_adapter(tmp_path, WeightMap(model), None, ()))
    WeightSwitch(model, can_undo=False).apply(adapter)
    torch.testing.assert_close(model(tokens).logits, live(tokens).logits, atol=1e-5, rtol=0)


def test_weights_with_an_adapter_beside_them_need_adapter_path(native, own_copy, adapter):
    shutil.copytree(adapter, own_copy, dirs_exist_ok=True)
    with pytest.raises(RefusedError, match="both whole weights and an adapter"):
        load(own_copy)
    assert_same_weights(load(own_copy, adapter_path="none").model, load(native).model)
    assert_same_weights(load(own_copy, adapter_path=own_copy).model, load(native, adapter_path=adapter).model)


def test_an_adapters_mtp_tensors_are_skipped(native, adapter):
    expected = load(native, adapter_path=adapter).model
    module = "base_model.model.language_model.mtp.layers.0.eh_proj"
    mtp = {f"{module}.lora_{part}.weight": factor for part, factor in zip("AB", low_rank((32, 64)), strict=True)}
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors.update(mtp))
    assert_same_weights(load(native, adapter_path=adapter).model, expected)


@pytest.mark.parametrize("values", [{"model_name": "hf_vlm"}, {"trust_remote_code": True}], ids=str)
def test_transformers_is_never_given_weights_with_an_adapter_beside_them(own_copy, adapter, values):
    shutil.copytree(adapter, own_copy, dirs_exist_ok=True)
    with pytest.raises(RefusedError, match="Move the adapter"):
        load(own_copy, adapter_path="none", **values)
