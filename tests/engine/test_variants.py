"""Many runs on one loaded Nemotron Omni."""

import gc
import json
import os
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from avlm.checkpoints.edits import Weight
from avlm.console import collect_warnings
from avlm.engine import host_copy
from avlm.engine.jobs import ClipJob, Features, ListFeed
from avlm.errors import RefusedError
from avlm.families import base_tensors, switch
from tests.checkpoints import helpers
from tests.checkpoints.test_megatron import edit_run_config
from tests.engine.running import ROWS, Running, assert_each_is_a_load_of_its_own, assert_same
from tests.support import tiny_omni
from tests.support.engines import answer_all, make_job
from tests.support.inputs import question_row

LAYERS = "language_model.backbone.layers"
RADIO = "vision_model.radio_model.model"
BLANK_CLIP = replace(helpers.CLIP, frames=np.broadcast_to(np.uint8(0), helpers.CLIP.frames.shape))


def save_adapter(folder, base, modules, whole=(), seed=0, **files):
    """LoRA on `modules`, and other values for the tensors `whole`."""
    stored = load_file(base / "model.safetensors")
    factors = {module: helpers.low_rank(stored[f"{module}.weight"].shape, seed=seed) for module in modules}
    helpers.save_adapter(folder, factors)
    if whole:
        changed = {name: stored[name].flip(0) * 0.77 for name in whole}
        save_file(changed, folder / "non_lora_trainables.safetensors")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It has what the fast engine takes shortcuts on: layer scales of one, and routers that are exact in bfloat16."""
    model = tiny_omni.make_model().bfloat16().float()
    for name, tensor in model.state_dict().items():
        if name.endswith("lambda1"):
            tensor.fill_(1)
        elif name.endswith("_proj.weight"):
            tensor *= 1.001  # not exact in bfloat16, so a merge must start from the stored values
    return tiny_omni.save_native(tmp_path_factory.mktemp("base"), model)


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    """Their settings, by name."""
    folder = tmp_path_factory.mktemp("adapters")
    attention = [f"{LAYERS}.2.mixer.{part}_proj" for part in "qkv"]
    mamba = [f"{LAYERS}.0.mixer.{name}" for name in ("A_log", "D", "dt_bias", "conv1d.weight")]
    scale = next(name for name in load_file(base / "model.safetensors") if name.endswith("lambda1"))
    experts = [f"{LAYERS}.1.mixer.{name}" for name in ("gate", "experts.1.up_proj", "experts.4.down_proj")]
    router_bias = f"{LAYERS}.1.mixer.gate.e_score_correction_bias"
    towers = [f"{RADIO}.blocks.0.attn.qkv", "sound_encoder.encoder.layers.0.self_attn.v_proj"]
    saved = ["language_model.lm_head", "language_model.backbone.embeddings", "language_model.backbone.norm_f"]
    video = {"video_target_num_patches": 36, "norm_mean": [0.1, 0.2, 0.3]}
    adapters = {
        "attention": save_adapter(folder / "a", base, [*attention, helpers.IN_PROJ]),
        "projector": save_adapter(folder / "b", base, [attention[1], "mlp1.1"], [*mamba, scale], seed=1),
        "experts": save_adapter(folder / "c", base, experts, [router_bias]),
        "processor": save_adapter(folder / "d", base, [helpers.IN_PROJ], seed=2, video_preprocessor_config=video),
        "towers": save_adapter(folder / "e", base, towers, [f"{RADIO}.patch_generator.pos_embed"]),
        "saved modules": save_adapter(folder / "f", base, [attention[0]], seed=3),
    }
    stored = load_file(base / "model.safetensors")
    whole = {f"base_model.model.{module}.weight": stored[f"{module}.weight"] * 0.9 for module in saved}
    helpers.edit_tensors(adapters["saved modules"] / "adapter_model.safetensors", lambda own: own.update(whole))
    # These two have the first one's tensors. NeMo AutoModel's audio tower scales its input.
    for name, file, text in [
        ("template", "chat_template.jinja", "Be brief.\n" + tiny_omni.CHAT_TEMPLATE),
        ("audio scale", "automodel_peft_config.json", "{}"),
    ]:
        adapters[name] = shutil.copytree(adapters["attention"], folder / name)
        (adapters[name] / file).write_text(text)
    return {name: {"adapter_path": path} for name, path in adapters.items()} | {
        "none": {},
        "none, shown like an adapter": {"shown_like": adapters["processor"]},
        "relu": {"vision_projector_activation": "relu"},
    }


@pytest.mark.parametrize(
    ("engine", "dtype"), [("fast", torch.float32), ("fast", torch.bfloat16), ("plain", torch.float32)], ids=str
)
def test_each_variant_gives_the_logits_of_a_load_of_its_own(base, runs, device, engine, dtype):
    assert_each_is_a_load_of_its_own(base, runs, device, dtype, engine=engine)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_graphs_that_were_captured_before_a_change_follow_it(base, runs, gpu, dtype, monkeypatch):
    own = {name: Running(base, gpu, dtype, **values).logits() for name, values in runs.items()}
    running, replay, replayed = Running(base, gpu, dtype, **runs["attention"]), torch.cuda.CUDAGraph.replay, []
    at_the_start = [captured.graph for captured in running.engine._runner._graphs._captured.values()]
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(graph) or replay(graph))

    for name in (name for other in runs for name in (other, "attention")):
        replayed.clear()
        assert_same(running.logits(running.variant(**runs[name])), own[name])
        assert set(replayed) & set(at_the_start), name


def test_megatrons_adapters_on_megatrons_base(tiny, tmp_path):
    folder = tiny / "megatron"
    names = ["b08_dist_loraall_tp2ep2etp1", "b05_fsdp_lora_tp2ep2etp1", "b08_dist_loraexp_tp1ep2etp1"]
    runs = {name: {"adapter_path": folder / name} for name in names} | {"none": {}}
    stretched = shutil.copytree(folder / names[0] / "iter_0000000", tmp_path / "stretched")
    runs["stretched positions"] = {"adapter_path": edit_run_config(stretched, "model", radio_interpolate_only_cpe=True)}
    common = {"hf_model_path": tiny / "config-only", "vision_projector_activation": "relu2"}
    assert_each_is_a_load_of_its_own(
        folder / "b08_dist_base_tp2ep1etp2", runs, model_name="nemotron_omni_mbridge", **common
    )


def test_at_temporal_size_1_frames_go_through_each_variants_video_embedder(base, tmp_path):
    folded = helpers.fold(shutil.copytree(base, tmp_path / "folded"))
    adapter = save_adapter(tmp_path / "adapter", folded, [helpers.VIDEO_EMBEDDER.removesuffix(".weight")])
    assert_each_is_a_load_of_its_own(folded, {"adapted": {"adapter_path": adapter}, "none": {}})


@pytest.mark.parametrize("small_elements", [0, switch.SMALL_ELEMENTS], ids=["singly", "in threads"])
def test_after_an_adapter_that_is_cut_short_midway_any_variant_is_right(
    base, runs, device, tmp_path, monkeypatch, small_elements
):
    monkeypatch.setattr(switch, "SMALL_ELEMENTS", small_elements)
    damaged = shutil.copytree(runs["projector"]["adapter_path"], tmp_path / "damaged")
    running, copy_to = Running(base, device, **runs["attention"]), Weight.copy_to
    expected, broken = running.logits(), running.variant(adapter_path=damaged)

    def cut_and_copy(weight, *arguments):
        """The header has been read by now. The whole tensors lie in another file, and are written."""
        os.truncate(damaged / "adapter_model.safetensors", 8)
        copy_to(weight, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RefusedError, match="ends inside a tensor"):
        patch.setattr(Weight, "copy_to", cut_and_copy)
        broken.apply()
    assert not torch.allclose(running.logits(), expected, atol=1e-3)
    assert_same(running.logits(running.first), expected)


def test_only_what_the_last_or_the_next_adapter_edits_is_written(base, runs, monkeypatch):
    running, written = Running(base, **runs["attention"]), []
    monkeypatch.setattr(Weight, "copy_to", lambda *_: written.append(1))
    counts = []
    for name in ("attention", "experts", "none", "relu"):
        running.variant(**runs[name]).apply()
        counts.append(len(written))
        written.clear()
    assert counts == [0, 4 + 4, 4, 0]


def test_base_tensors_are_read_once_within_the_bound_and_again_beyond_it(base, runs, device, tmp_path, monkeypatch):
    monkeypatch.setattr(host_copy, "PAGE_BYTES", 1024)
    copy = shutil.copytree(base, tmp_path / "base")
    roomy = Running(copy, device, **runs["attention"])
    monkeypatch.setattr(base_tensors, "MAX_HOST_BYTES", 8000)
    tight = Running(copy, device, **runs["attention"])
    expected, others = roomy.logits(), [running.variant(**runs["projector"]) for running in (roomy, tight)]
    assert_same(tight.logits(others[1]), roomy.logits(others[0]))
    assert_same(tight.logits(tight.first), expected)

    (copy / "model.safetensors").unlink()
    assert_same(roomy.logits(roomy.first), expected)
    with pytest.raises(RefusedError, match="can't read"):
        others[1].apply()


def test_an_adapter_that_was_saved_again_is_another(base, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", base, [helpers.IN_PROJ])
    running = Running(base, adapter_path=adapter)
    shutil.rmtree(adapter)
    save_adapter(adapter, base, [helpers.IN_PROJ], seed=1)
    assert_same(running.logits(running.variant(adapter_path=adapter)), Running(base, adapter_path=adapter).logits())


def test_convolution_biases_come_and_go_with_the_adapter(base, tmp_path):
    biased = shutil.copytree(base, tmp_path / "biased")

    def add_biases(tensors):
        for name in [name for name in tensors if ".conv." in name and "wise_conv" in name]:
            tensors[name.replace("weight", "bias")] = torch.linspace(-1, 1, len(tensors[name]))

    helpers.edit_tensors(biased / "model.safetensors", add_biases)
    adapter = save_adapter(tmp_path / "adapter", base, [helpers.IN_PROJ], automodel_peft_config={})
    values = {"adapter_path": adapter, "audio_scale_input": False}
    running = Running(biased, **values)
    without, none = running.logits(), running.variant()
    assert "applied" in none.details["convolution biases"]
    assert none.towers != running.first.towers
    assert_same(running.logits(none), Running(biased).logits())
    assert_same(running.logits(running.first), without)


def test_the_plain_engine_follows_the_variants_generation_config(base, tmp_path):
    running = Running(base, engine="plain")
    running.logits()
    usual = answer_all(running.engine, [running.job(running.first)])[0].tokens[0]
    adapter = save_adapter(tmp_path / "a", base, ["mlp1.1"], generation_config={"suppress_tokens": [usual]})
    helpers.edit_json(adapter / "adapter_config.json", lambda config: config.update(lora_alpha=0))
    firsts = []
    for model in (running.variant(engine="plain", adapter_path=adapter), running.first):
        model.apply()
        firsts.append(answer_all(running.engine, [running.job(model)])[0].tokens[0])
        assert model.towers is None
    assert firsts[0] != firsts[1] == usual


def test_a_variant_warns_and_refuses_as_a_load_does_and_applying_it_is_silent(base, tmp_path):
    running, shape = Running(base), load_file(base / "model.safetensors")[f"{helpers.IN_PROJ}.weight"].shape
    zeros = helpers.save_adapter(tmp_path / "zeros", {helpers.IN_PROJ: [0 * f for f in helpers.low_rank(shape)]})
    with collect_warnings() as warnings:
        running.variant(adapter_path=zeros).apply()
    assert ["all zero" in warning.message for warning in warnings] == [True]
    with pytest.raises(RefusedError, match="has no place"):
        running.variant(adapter_path=helpers.save_adapter(tmp_path / "stray", {"nowhere": helpers.low_rank(shape)}))
    with pytest.raises(RefusedError, match="a load of its own, as it has another base"):
        running.first.variant(*helpers.trained_settings(shutil.copytree(base, tmp_path / "other"), batch_size=4))


def test_load_keys_differ_only_where_another_load_is_needed(base, runs, tmp_path):
    def key(path=base, **values):
        spec, sources = helpers.trained_settings(path, **values)
        return helpers.family_of(spec).load_key(spec, sources)

    same = [*runs.values(), {"video_fps": 1, "max_new_tokens": 3}, {"engine": "fast"}]
    assert len({key(**values) for values in same}) == 1
    for_generate = save_adapter(tmp_path / "a", base, ["mlp1.1"], generation_config={"min_new_tokens": 2})
    others = [{}, {"path": shutil.copytree(base, tmp_path / "b")}, {"dtype": "bf16"}, {"adapter_path": for_generate}]
    others += [{"engine": "megatron"}, {"engine": "megatron", **runs["attention"]}]
    assert len({key(**values) for values in others}) == len(others)


def test_towers_are_equal_exactly_when_the_features_are(base, runs, device, tmp_path):
    running, statistics = Running(base, device), "sound_encoder.encoder.layers.0.conv.norm.running_mean"
    frozen = shutil.copytree(runs["attention"]["adapter_path"], tmp_path / "frozen")
    save_file(
        {statistics: load_file(base / "model.safetensors")[statistics]}, frozen / "non_lora_trainables.safetensors"
    )
    adapters = [
        frozen,
        save_adapter(tmp_path / "statistics", base, [helpers.IN_PROJ], [statistics]),
        save_adapter(tmp_path / "projector", base, ["mlp1.1"]),
        save_adapter(tmp_path / "same projector", base, ["mlp1.1", helpers.IN_PROJ]),
        save_adapter(tmp_path / "other projector", base, ["mlp1.1"], seed=1),
    ]
    for name, file in {
        "mel": {"processor_config": {"feature_extractor": {"preemphasis": 0.5}}},
        "patches": {"video_preprocessor_config": {"video_target_num_patches": 36}},
        "colours": {"video_preprocessor_config": {"norm_std": [0.1, 0.2, 0.3]}},
    }.items():
        adapters.append(save_adapter(tmp_path / name, base, [helpers.IN_PROJ], **file))
    pairs = set()
    for values in (*runs.values(), *({"adapter_path": adapter} for adapter in adapters)):
        model, box = running.variant(**values), Features()
        running.logits(model, replace(running.job(model), features=box))
        pairs.add((model.towers, box.to(device).cpu().numpy().tobytes()))
    assert len(pairs) == len({towers for towers, _ in pairs}) == len({features for _, features in pairs}) == 12


def test_features_from_a_box_give_the_same_logits(base, runs, device, monkeypatch):
    monkeypatch.setattr(host_copy, "PAGE_BYTES", 1024)
    running, box = Running(base, device), Features()
    assert (bool(box), box.nbytes) == (False, 0)
    running.logits(job=replace(running.job(running.first), features=box))
    assert box.to(device).nbytes <= box.nbytes < box.to(device).nbytes + 1024

    other = running.variant(**runs["attention"])

    def from_the_box(clip):
        prompts = other.prompter.for_clips(clip)
        tokens = [prompts.prompt(row).request.tokens for row in ROWS]
        requests = running.job(other).requests
        return ClipJob([replace(request, tokens=own) for request, own in zip(requests, tokens, strict=True)], {}, box)

    assert_same(running.logits(other, from_the_box(BLANK_CLIP)), running.logits(other))
    longer = replace(BLANK_CLIP, sound=np.tile(BLANK_CLIP.sound, 2))
    for job in (from_the_box(longer), replace(from_the_box(BLANK_CLIP), features=Features())):
        assert all("placeholder tokens" in outcome.error for outcome in answer_all(running.engine, [job]).values())


def test_a_turn_that_was_left_midway_leaves_nothing_to_the_next(base):
    running = Running(base)
    expected = running.logits()
    rows = [question_row(index, "Who?") for index in range(5, 9)]
    turn = running.engine.answer(ListFeed([make_job(running.first.prompter, helpers.CLIP, rows, [1, 1, 1, 5])]))
    next(turn)
    turn.close()
    assert_same(running.logits(), expected)


def test_a_load_is_freed_with_its_variants_and_its_engine(base, runs):
    running = Running(base)
    running.logits(running.variant(**runs["projector"]))
    head = weakref.ref(running.engine._runner._head.weight)
    del running
    gc.collect()
    assert head() is None
