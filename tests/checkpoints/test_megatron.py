"""Checkpoints that Megatron-Bridge wrote, as they are and damaged."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file

from avlm.checkpoints import fingerprint, stored
from avlm.checkpoints.locate import pin_latest
from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.checkpoints.megatron.index import read_iteration
from avlm.config.spec import KEYS
from avlm.console import collect_warnings
from avlm.errors import RefusedError
from tests.checkpoints.helpers import (
    assert_same_weights,
    edit_json,
    export_spec,
    fast_answers,
    find_sources,
    load,
    logit_gap,
    trained_settings,
)
from tests.support.inputs import hf_row, make_spec, read_rows, run_info, write_clip, write_rows
from tests.support.tiny_omni import omni

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DIST, FUSED, SPLIT = "b08_dist_base_tp2ep1etp2", "b08_fsdp_base_tp2ep1etp1", "b05_fsdp_base_tp1ep2etp1_split"
BASES = [
    DIST,
    FUSED,
    SPLIT,
    "b05_dist_base_tp2ep2etp1",
    "b05_fsdp_base_tp2ep2etp1_dp2",
    "b08_fsdp_base_tp1ep2etp1_master",
]
LORA = "b08_dist_loraall_tp2ep2etp1"
ADAPTERS = [
    LORA, "b05_dist_lora_tp2ep2etp1", "b05_fsdp_lora_tp1ep2etp1", "b05_fsdp_lora_tp2ep2etp1",
    "b08_dist_loraexp_tp1ep2etp1", "b08_fsdp_loraall_tp1ep2etp1",
]  # fmt: skip
LAYERS = "language_model.decoder.layers"
BRIDGE = Path(__file__).parents[2] / "avlm/inference/megatron-bridge"


@pytest.fixture(scope="module")
def twin(tiny):
    return omni.NemotronH_Omni_Reasoning_V3.from_pretrained(tiny / "native", dtype=torch.float32)


@pytest.fixture
def bridge(tiny):
    """Loads a fixture by its name, or any path."""

    def load_with_bridge_settings(base, adapter=None, **values):
        values = {"model_name": "nemotron_omni_mbridge", "hf_model_path": tiny / "config-only", **values}
        values.setdefault("vision_projector_activation", "relu2")  # files from Bridge 0.5 don't say
        return load(tiny / "megatron" / base, adapter_path=adapter and tiny / "megatron" / adapter, **values)

    return load_with_bridge_settings


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda name: shutil.copytree(tiny / "megatron" / name, tmp_path / name) / "iter_0000000"


def edit_weights(iteration, change):
    """Saves the changed tensors with torch's own writer."""
    tensors = {key: tensor.read() for key, tensor in open_chunks(read_iteration(iteration)).items()}
    change(tensors)
    for file in iteration.glob("*.distcp"):
        file.unlink()
    dcp.save(tensors, storage_writer=dcp.FileSystemWriter(iteration), no_dist=True)
    return iteration


def edit_metadata(iteration, change):
    metadata = pickle.loads((iteration / ".metadata").read_bytes())
    change(metadata)
    (iteration / ".metadata").write_bytes(pickle.dumps(metadata))
    return iteration


def edit_run_config(iteration, section, **values):
    config = yaml.load((iteration / "run_config.yaml").read_text(), yaml.CSafeLoader)
    config[section] = (config[section] or {}) | values
    (iteration / "run_config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
    return iteration


@torch.no_grad()
def fixture_logits(tiny, model):
    inputs = load_file(tiny / "inputs.safetensors")
    media = {"pixel_values_videos": inputs["frames"].float().view(1, 2, 6, 64, 64), "input_features": inputs["mel"]}
    return {"text": model(inputs["text_ids"]).logits, "omni": model(inputs["omni_ids"], **media).logits}


@pytest.mark.parametrize("base", BASES)
def test_every_base_is_bit_identical_to_its_twin(bridge, twin, base):
    loaded = bridge(base)
    assert_same_weights(loaded.model, twin)
    assert loaded.details["checkpoint format"] == f"Megatron {'torch_dist' if '_dist_' in base else 'fsdp_dtensor'}"


@pytest.mark.parametrize("base", [FUSED, "../published"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_every_adapter_gives_megatrons_logits(tiny, bridge, adapter, base):
    expected = load_file(tiny / f"logits/{adapter.replace('dist', 'logits').replace('fsdp', 'logits')}.safetensors")
    logits = fixture_logits(tiny, bridge(base, adapter).model)
    assert (logits["text"] - expected["text"]).abs().max() < 1e-5
    assert (logits["omni"] - expected["omni"]).abs().max() < 5e-3


def test_the_adapter_that_lost_experts_is_refused(bridge):
    with pytest.raises(RefusedError, match=r"experts\.linear_fc\d\.adapter\S+ holds 2 of 4 experts"):
        bridge(DIST, "b08_fsdp_loraexp_tp1ep2etp1")


def test_an_adapters_plain_tensors_replace_the_bases(bridge, copy):
    adapter = edit_weights(copy(LORA), lambda tensors: tensors[f"{LAYERS}.1.mlp.router.expert_bias"].fill_(7))
    assert bridge(DIST, adapter).model.language_model.model.layers[1].mixer.gate.e_score_correction_bias.eq(7).all()


def test_expert_factors_that_were_trained_in_shares_are_refused(tiny, bridge, copy, tmp_path):
    expected = bridge(DIST, adapter := copy("b08_dist_loraexp_tp1ep2etp1")).model
    edit_run_config(adapter, "model", expert_tensor_parallel_size=2)
    values = {"model_path": tiny / "published", "adapter_path": adapter}
    with pytest.raises(RefusedError, match=r"trained at ETP 2.*engine: megatron and expert_tensor_parallel_size: 2"):
        load(**values)
    with pytest.raises(RefusedError, match="trained at ETP 2"):
        export_spec(make_spec(**values), tmp_path / "out")
    assert_same_weights(bridge(DIST, adapter, continues_format_1=True).model, expected)


def test_an_adapters_rank_is_its_factors_own(bridge, copy):
    adapter = edit_run_config(copy(LORA), "peft", dim=64)
    assert_same_weights(bridge(DIST, adapter).model, bridge(DIST, LORA).model)


def test_the_relu_projector_reaches_the_fast_engine(tiny, bridge, twin):
    oracle = type(twin).from_pretrained(tiny / "native", dtype=torch.float32)
    oracle.multi_modal_projector.act = torch.nn.ReLU()
    loaded = bridge(SPLIT, vision_projector_activation="relu")
    answers = fast_answers(loaded)
    assert logit_gap(answers, oracle, loaded.processor) < 1e-4 < 1e-2 < logit_gap(answers, twin, loaded.processor)
    with pytest.raises(RefusedError, match="vision_projector_activation"):
        find_sources(make_spec(model_name="hf_vlm", vision_projector_activation="relu"))


def test_a_run_from_before_the_projector_setting_resumes_only_with_its_default():
    def info(**values):
        return run_info(1, **values)

    earlier = info()
    del earlier.settings["vision_projector_activation"]
    assert info().changes_since(earlier) == []
    assert info(vision_projector_activation="relu").changes_since(earlier) == [
        "vision_projector_activation was relu2 and is relu"
    ]


def test_a_run_folder_leads_to_the_iteration_that_it_records(bridge, twin, copy):
    root = copy(DIST).parent
    (root / "iter_0000000").rename(root / "iter_0000020")
    (root / "iter_0000030").mkdir()
    with pytest.raises(RefusedError, match="iter_0000000, which does not exist"):
        bridge(root)
    (root / "latest_checkpointed_iteration.txt").write_text("20\n")
    assert_same_weights(bridge(root).model, twin)
    assert pin_latest(str(root), "model_path") == str(root / "iter_0000020")
    (root / "latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(RefusedError, match="iter_0000020, iter_0000030"):
        bridge(root)


@pytest.mark.parametrize(
    "base, is_fsdp, warns", [(DIST, True, 1), (FUSED, False, 1), (FUSED, True, 0), (DIST, None, 0)]
)
def test_is_fsdp_warns_when_the_files_contradict_it(bridge, capsys, base, is_fsdp, warns):
    bridge(base, is_fsdp=is_fsdp)
    assert capsys.readouterr().err.count("warning: is_fsdp") == warns


def test_optimizer_state_and_padding_are_skipped_unread(bridge, twin, copy, monkeypatch):
    def as_in_training(tensors):
        tensors |= {"optimizer.state.exp_avg.weight": torch.ones(10**6), "rng_state": torch.ones(3)}
        for key in ("language_model.embedding.word_embeddings.weight", "language_model.output_layer.weight"):
            tensors[key] = torch.cat([tensors[key], tensors[key][:128]])

    iteration = edit_weights(copy(DIST), as_in_training)
    sizes, read = [], stored.Block.read
    monkeypatch.setattr(stored.Block, "read", lambda *where: sizes.append((data := read(*where)).numel()) or data)
    assert_same_weights(bridge(iteration).model, twin)
    ones_from_the_config = ("lambda1", "summary_idxs")
    assert sum(sizes) == sum(
        t.numel() for name, t in twin.state_dict().items() if not name.endswith(ones_from_the_config)
    )

    with pytest.raises(RefusedError, match="is an SFT checkpoint"):
        bridge(iteration, LORA)


def test_chunks_are_read_as_torch_reads_them(copy):
    base = torch.arange(120.0).view(4, 5, 6)
    odd = {"transposed": base[0].T, "offset": base[2], "scalar": torch.tensor(3), "half": base.half().permute(2, 0, 1)}
    odd |= {"rows first": base[0, :, :5].clone(), "columns first": base[0, :, :5].clone().T}  # alike but for strides
    iteration = edit_weights(copy(DIST), lambda tensors: tensors.update(odd))
    opened = open_chunks(read_iteration(iteration))
    torch.testing.assert_close({key: opened[key].read() for key in odd}, odd, atol=0, rtol=0, check_stride=False)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_a_checkpoint_is_run(bridge, twin, copy, tmp_path):
    iteration = copy(DIST)
    edit_metadata(iteration, lambda metadata: setattr(metadata, "mcore_data", MakesFolder(tmp_path / "ran")))
    assert_same_weights(bridge(iteration).model, twin)

    chunk = read_iteration(iteration).weights["language_model.output_layer.weight"].chunks[0]
    with chunk.path.open("r+b") as file:
        file.seek(chunk.span.start)
        file.write(bytes(len(chunk.span)))
        file.seek(chunk.span.start)
        torch.save(MakesFolder(tmp_path / "ran"), file)
    with pytest.raises(RefusedError, match=rf"{chunk.path.name} is damaged where it holds \S+output_layer"):
        bridge(iteration)
    with (iteration / "run_config.yaml").open("a") as file:
        file.write(f"extra: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']\n")
    with pytest.raises(RefusedError, match=r"run_config\.yaml"):
        bridge(iteration)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [".metadata", "run_config.yaml", "__1_0.distcp"])
@pytest.mark.parametrize("keep", [None, 0])
def test_a_half_written_iteration_is_refused_by_file(bridge, copy, name, keep):
    path = copy(FUSED) / name
    path.unlink() if keep is None else os.truncate(path, keep)
    with pytest.raises(RefusedError, match=name):
        bridge(path.parent)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_cut_file_is_refused(bridge, copy, name):
    path = copy(DIST) / name
    os.truncate(path, path.stat().st_size - 20)
    with pytest.raises(RefusedError, match=f"{name} is .*half written"):
        bridge(path.parent)


QKV, FC1 = f"{LAYERS}.3.self_attention.linear_qkv.weight", f"{LAYERS}.1.mlp.experts.experts.linear_fc1.weight"


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda m: m.state_dict_metadata[QKV].chunks.pop(), f"don't cover {QKV}"),
        (lambda m: m.state_dict_metadata.pop("language_model.decoder.final_norm.weight"), "nothing for .*norm_f"),
        (lambda m: m.state_dict_metadata.pop("vision_model.video_embedder.weight"), "nothing for .*video_patch"),
        (lambda m: m.state_dict_metadata.pop(f"{LAYERS}.0.mixer.in_proj.weight.B"), r"0\.mixer\.in_proj.*sections"),
        (lambda m: setattr(next(iter(m.storage_data.values())), "relative_path", "../other"), "outside its folder"),
    ],
    ids=["chunk", "tensor", "video embedder", "section", "path"],
)
def test_an_index_with_something_missing_is_refused(bridge, copy, change, message):
    with pytest.raises(RefusedError, match=message):
        bridge(edit_metadata(copy(DIST), change))


@pytest.mark.parametrize(
    "change, message",
    [
        (
            lambda t: t.update({f"{LAYERS}.3.self_attention.q_layernorm.weight": torch.ones(8)}),
            "no place .*q_layernorm",
        ),
        (lambda t: t.update({QKV: t[QKV][:-8]}), rf"{QKV} has the shape \[88, 32\]"),
        (lambda t: t.update({FC1: t[FC1][:3]}), f"{FC1} .* should stack 4 experts"),
        (lambda t: t.update({FC1: t[FC1][:, :, :9]}), r"experts\.0\.up_proj\.weight has the shape \[24, 9\]"),
        (lambda t: t.update({FC1: t[FC1].to(torch.uint8)}), "quantised"),
    ],
    ids=["stray", "rows", "experts", "columns", "quantised"],
)
def test_a_tensor_that_does_not_fit_is_named(bridge, copy, change, message):
    with pytest.raises(RefusedError, match=message):
        bridge(edit_weights(copy(DIST), change))


@pytest.mark.parametrize(
    "values, message",
    [
        ({"tensor_model_parallel_size": None}, "depends on model.tensor_model_parallel_size"),
        ({"moe_router_topk": 3}, "moe_router_topk 3, but the model's config has num_experts_per_tok 2"),
        ({"layernorm_zero_centered_gamma": True}, "layernorm_zero_centered_gamma"),
    ],
)
def test_a_run_config_that_leaves_doubt_is_refused(bridge, copy, values, message):
    with pytest.raises(RefusedError, match=message):
        bridge(edit_run_config(copy(FUSED), "model", **values))


def test_positions_are_stretched_where_training_stretched_them(tiny, bridge, copy, tmp_path):
    def positions(*names, **values):
        embeddings = bridge(*names, **values).model.vision_model.embeddings
        side = embeddings.max_rows
        embeddings.position_embedding[0, :, 0] = torch.arange(side * side) // side  # each place holds its row
        return embeddings._interpolate_position_embedding((side // 2, side), torch.float32)[0, ::side, 0]

    cropped = positions(DIST, LORA)
    assert cropped.tolist() == list(range(len(cropped)))
    adapter = edit_run_config(copy(LORA), "model", radio_interpolate_only_cpe=True)
    assert positions(DIST, adapter).equal(2 * cropped + 0.5)
    assert positions(DIST, adapter, preprocessing="legacy").equal(cropped)
    assert positions(DIST, adapter, continues_format_1=True).equal(cropped)
    assert positions(edit_run_config(copy(DIST), "model", radio_interpolate_only_cpe=True)).equal(cropped)  # untrained
    with pytest.raises(RefusedError, match="radio_interpolate_only_cpe, which can't be exported"):
        export_spec(make_spec(model_path=tiny / "published", adapter_path=adapter), tmp_path / "out")
    with pytest.raises(RefusedError, match="radio_cpe_aspect_ratio_select"):
        bridge(DIST, edit_run_config(adapter, "model", radio_cpe_aspect_ratio_select=True))


def test_the_projector_of_a_model_that_bridge_0_5_trained_is_known_or_asked_for(tiny, copy):
    def resolve(**values):
        with collect_warnings() as warnings:
            settings, _ = trained_settings(hf_model_path=tiny / "config-only", **values)
        return settings.weights.vision_projector_activation, settings.source(key), [w.affects_scores for w in warnings]

    key, base, adapter = "vision_projector_activation", copy(SPLIT), copy("b05_dist_lora_tp2ep2etp1")
    assert resolve(model_path=base) == ("relu2", "default", [])
    with pytest.raises(RefusedError, match=f"Set {key}: relu if"):
        resolve(model_path=base, adapter_path=adapter)
    edit_run_config(base, "train", train_iters=10)
    with pytest.raises(RefusedError, match=f"Set {key}: relu if"):
        resolve(model_path=base)
    assert resolve(model_path=base, **{key: "relu"}) == ("relu", "test", [])
    assert resolve(model_path=base, continues_format_1=True) == ("relu2", "default", [True])
    edit_run_config(base, "dataset", _target_="training.data.ConversationJsonlProvider")
    assert resolve(model_path=base) == ("relu2", str(base / "run_config.yaml"), [])
    assert resolve(model_path=base, **{key: "relu"}) == ("relu", "test", [True])
    assert resolve(model_path=tiny / "published", adapter_path=copy(LORA), **{key: "relu"}) == ("relu", "test", [True])


@pytest.mark.parametrize(
    "values, message",
    [
        ({"_target_": "megatron.bridge.peft.dora.DoRA"}, "DoRA"),
        ({"_target_": "megatron.bridge.peft.canonical_lora.CanonicalLoRA"}, "CanonicalLoRA"),
        ({"experts_shared_outer_loras": True}, "experts_shared_outer_loras"),
        ({"alpha": None}, r"peft\.alpha"),
    ],
)
def test_an_adapter_of_another_kind_is_refused(bridge, copy, values, message):
    with pytest.raises(RefusedError, match=message):
        bridge(DIST, edit_run_config(copy(LORA), "peft", **values))


@pytest.mark.parametrize("lost", [["in"], ["out"], ["in", "out"]], ids=str)
def test_an_adapter_that_lost_a_factor_is_refused(bridge, copy, lost):
    keys = [f"{LAYERS}.0.mixer.out_proj.adapter.linear_{factor}.weight" for factor in lost]
    adapter = edit_metadata(copy(LORA), lambda metadata: [metadata.state_dict_metadata.pop(key) for key in keys])
    with pytest.raises(RefusedError, match=r"0\.mixer\.out_proj\.adapter"):
        bridge(DIST, adapter)


@pytest.mark.parametrize(
    "base, adapter, values, message",
    [
        (LORA, None, {}, "is a LoRA adapter"),
        (DIST, FUSED, {}, "holds no LoRA tensors"),
        (DIST, None, {"hf_model_path": None}, "set hf_model_path"),
        (DIST, None, {"model_name": "hf_vlm"}, "needs model_name: nemotron_omni_mbridge"),
        ("../native", LORA, {"trust_remote_code": True}, "without trust_remote_code"),
    ],
)
def test_settings_that_do_not_suit_the_files_are_refused(bridge, base, adapter, values, message):
    with pytest.raises(RefusedError, match=message):
        bridge(base, adapter, **values)


def test_the_siblings_tensors_find_their_places(tiny, bridge, copy, tmp_path):
    """Latent experts, MTP and the final vision norm, under megatron-core's names. Bridge wrote no such fixture."""
    config = shutil.copytree(tiny / "config-only", tmp_path / "config")
    edit_json(config / "config.json", lambda c: c["llm_config"].update(moe_latent_size=32, num_nextn_predict_layers=1))
    edit_json(config / "config.json", lambda c: c.pop("sound_config"))
    added = {f"{LAYERS}.{n}.mlp.fc{i}_latent_proj.weight": torch.randn(32, 32) for n in (1, 4) for i in (1, 2)}
    added |= {f"vision_model.decoder.final_layernorm.{leaf}": torch.randn(16) for leaf in ("weight", "bias")}

    def as_sibling(tensors):
        for key in [key for key in tensors if key.startswith("sound_")]:
            del tensors[key]
        tensors |= added | {"language_model.mtp.layers.0.eh_proj.weight": torch.ones(2)}

    model = bridge(edit_weights(copy(DIST), as_sibling), hf_model_path=config).model
    assert model.vision_final_layernorm.bias.equal(added["vision_model.decoder.final_layernorm.bias"])
    assert model.language_model.model.layers[4].mixer.fc2_latent_proj.weight.equal(
        added[f"{LAYERS}.4.mlp.fc2_latent_proj.weight"]
    )


@pytest.mark.parametrize("whole_bytes", [fingerprint.WHOLE_BYTES, 0], ids=["whole", "sampled"])
def test_fingerprints_follow_the_weights(tiny, copy, monkeypatch, whole_bytes):
    def fingerprints(base, adapter):
        settings = make_spec(model_path=base, adapter_path=adapter, hf_model_path=tiny / "config-only")
        return find_sources(settings).fingerprints()

    monkeypatch.setattr(fingerprint, "WHOLE_BYTES", whole_bytes)
    first, base, adapter = fingerprints(tiny / "megatron" / DIST, tiny / "megatron" / LORA), copy(DIST), copy(LORA)
    assert fingerprints(base, adapter) == first

    block = open_chunks(read_iteration(base))[FC1].pieces[-1].block()
    with block.path.open("r+b") as file:
        file.seek(block.start)
        file.write(bytes(64))
    second = fingerprints(base, edit_run_config(adapter, "peft", alpha=9))
    assert second["weights"] != first["weights"] and second["adapter"] != first["adapter"]


def test_a_login_node_finds_the_sources_without_torch(tiny):
    script = """
import sys
from avlm.config.layers import Override
from avlm.config.resolve import resolve_spec
from avlm.inference.common.models import find_family
for base in sys.argv[3:]:
    values = dict(adapter_path=sys.argv[1], hf_model_path=sys.argv[2], model_path=base, data_path="none.jsonl")
    spec = resolve_spec(None, [Override(*item, "test") for item in values.items()])
    find_family(spec).inspect(spec).fingerprints()
sys.exit("torch" in sys.modules)
"""
    paths = [tiny / "megatron" / LORA, tiny / "config-only", tiny / "megatron" / DIST, tiny / "published"]
    assert subprocess.run([sys.executable, "-c", script, *paths], cwd=BRIDGE.parents[2]).returncode == 0


@pytest.mark.parametrize("name", ["sft", "sft_fsdp", "lora", "lora_fsdp"])
def test_the_shipped_configs_hold_only_settings(name):
    values = yaml.safe_load((BRIDGE / f"configs/default_{name}.yaml").read_text())
    assert set(values) <= set(KEYS)
    assert values["inference_name"] == f"mbridge_inference_{name}"
    assert (values["is_fsdp"], "adapter_path" in values) == ("fsdp" in name, "lora" in name)


def test_the_entry_point_answers_a_file_with_a_shipped_config(tiny, tmp_path):
    data = write_rows(tmp_path / "eval.jsonl", [hf_row(write_clip(tmp_path / "clip.mp4"), "Who served?")])
    command = [
        sys.executable, BRIDGE / "entrypoint.py", "--config", BRIDGE / "configs/default_lora_fsdp.yaml",
        "--model-path", tiny / "megatron" / SPLIT, "--adapter-path", tiny / "megatron/b05_fsdp_lora_tp1ep2etp1",
        "--data-path", data, "--base-output-dir", tmp_path, "--set", f"hf_model_path={tiny / 'config-only'}",
        "--set", "max_new_tokens=3", "--set", "device=cpu", "--set", "vision_projector_activation=relu2",
    ]  # fmt: skip
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "Megatron fsdp_dtensor" in done.stderr and "warning" not in done.stderr
    (record,) = read_rows(tmp_path / "mbridge_inference_lora_fsdp/predictions.jsonl")
    assert (record["inference_status"], record["used_audio"]) == ("success", True)


def list_as_trained(adapter, key):
    listed = read_iteration(adapter).section("peft")["params_to_save"]
    return edit_run_config(adapter, "peft", params_to_save={*listed, key})


def test_an_adapter_that_lost_its_trained_projector_is_refused(bridge, copy):
    key = "llava_model.vision_projection.encoder.linear_fc1.weight"
    with pytest.raises(RefusedError, match=f"lacks {key}.*torch_dist"):
        bridge(SPLIT, list_as_trained(copy("b05_fsdp_lora_tp1ep2etp1"), key))


def test_trained_tensors_are_found_under_their_stacked_and_split_names(tiny, bridge, copy):
    base = open_chunks(read_iteration(tiny / "megatron" / DIST / "iter_0000000"))
    saved_as = {
        f"{LAYERS}.1.mlp.experts.linear_fc1.to_wrap.weight1": FC1,
        f"{LAYERS}.0.mixer.conv1d_weight": f"{LAYERS}.0.mixer.conv1d.weight.",
        "vision_model.decoder.layers.0.mlp.linear_fc2.to_wrap.bias": "vision_model.decoder.layers.mlp.linear_fc2.bias",
    }
    trained = {key: tensor.read() for key, tensor in base.items() if key.startswith(tuple(saved_as.values()))}
    adapter = edit_weights(copy(LORA), lambda tensors: tensors.update(trained))
    for key in saved_as:
        list_as_trained(adapter, key)
    assert_same_weights(bridge(DIST, adapter).model, bridge(DIST, LORA).model)


@pytest.mark.parametrize("prefix", ["chained_0.", "chained_1.chained_0."])
def test_chained_optimizers_are_skipped_and_mean_sft(bridge, twin, copy, prefix):
    state = {f"{prefix}optimizer.distributed.dp_group_idx_0.exp_avg": torch.ones(9)}
    iteration = edit_weights(copy(DIST), lambda tensors: tensors.update(state))
    iteration = iteration.rename(iteration.with_name("iter_0000100"))
    assert_same_weights(bridge(iteration).model, twin)
    with pytest.raises(RefusedError, match="is an SFT checkpoint"):
        bridge(iteration, LORA)


@pytest.mark.parametrize(
    "section, values", [("checkpoint", {"pretrained_checkpoint": "/ckpt/base"}), ("train", {"train_iters": 9})]
)
def test_sft_without_optimizer_state_is_told_by_its_run_config(bridge, copy, section, values):
    with pytest.raises(RefusedError, match="is an SFT checkpoint"):
        bridge(edit_run_config(copy(DIST), section, **values), LORA)


def test_an_adapter_of_another_temporal_size_is_refused(bridge, copy):
    with pytest.raises(RefusedError, match=r"temporal_patch_dim 1, but .* size 2; give the base model"):
        bridge(DIST, edit_run_config(copy(LORA), "model", temporal_patch_dim=1))


def test_a_base_of_temporal_size_1_embeds_frames_as_images(tiny, bridge, twin, copy, tmp_path):
    base = edit_weights(copy(DIST), lambda tensors: tensors.pop("vision_model.video_embedder.weight"))
    edit_run_config(base, "model", temporal_patch_dim=1)
    config = shutil.copytree(tiny / "config-only", tmp_path / "config")
    edit_json(config / "config.json", lambda values: values.update(video_temporal_patch_size=1))

    embeddings = bridge(base, hf_model_path=config).model.vision_model.embeddings
    assert embeddings.video_patch_projection.weight.equal(twin.vision_model.embeddings.patch_projection.weight)
    with pytest.raises(RefusedError, match="set video_temporal_patch_size to 1"):
        bridge(base)


@pytest.mark.parametrize(
    "key, value",
    [
        ("moe_router_score_function", "softmax"), ("moe_router_num_groups", 2), ("layernorm_epsilon", 1e-3),
        ("position_embedding_type", "rope"), ("radio_disable_cpe", True), ("image_token_index", 99),
        ("vocab_size", 263),
    ],
)  # fmt: skip
def test_a_run_config_of_another_model_is_refused_unless_the_key_is_null(bridge, copy, key, value):
    base = copy(DIST)
    with pytest.raises(RefusedError, match=f"has {key} {value}"):
        bridge(edit_run_config(base, "model", **{key: value}))
    bridge(edit_run_config(base, "model", **{key: None}))


def test_differences_that_change_no_answer_are_accepted(bridge, twin, copy):
    base = edit_run_config(copy(DIST), "model", vocab_size=250, moe_router_num_groups=2, moe_router_group_topk=2)
    assert_same_weights(bridge(base).model, twin)
