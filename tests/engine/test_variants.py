"""Many runs on one loaded model. A mixed model raises no error, so these compare logits with a load of its own."""

import gc
import json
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
from avlm.engine.jobs import ClipJob, Features, ListFeed, Sampling
from avlm.errors import RefusedError
from avlm.families import base_tensors
from avlm.families.loaded import Placement
from tests.checkpoints import helpers
from tests.support import tiny_omni, tiny_vlms
from tests.support.engines import LogitsLog, answer_all, make_job
from tests.support.inputs import question_row

CPU = torch.device("cpu")
ROWS = [question_row(*row) for row in enumerate(helpers.QUESTIONS)]
LAYERS = "language_model.backbone.layers"
BLANK_CLIP = replace(helpers.CLIP, frames=np.broadcast_to(np.uint8(0), helpers.CLIP.frames.shape))


class Running:
    """A load with its engine started."""

    def __init__(self, path, device=CPU, dtype=torch.float32, **values):
        self.path = path
        spec, sources = self.settings(**values)
        self.first = helpers.family_of(spec).load(spec, sources, Placement(device, dtype, ranks_on_device=16))
        self.engine = self.first.start_engine(lambda *step: self.log(*step))

    def settings(self, **values):
        return helpers.trained_settings(self.path, batch_size=4, **values)

    def variant(self, **values):
        return self.first.variant(*self.settings(**values))

    def job(self, model, clip=helpers.CLIP):
        return make_job(model.prompter, clip, ROWS, [3, 2], Sampling(3))

    def logits(self, model=None, job=None):
        """Of the first run as it was loaded, or of a variant."""
        if model:
            model.apply()
        self.log = LogitsLog()
        outcomes = answer_all(self.engine, [job or self.job(model or self.first)])
        return torch.cat([self.log.of(outcomes[row.index]) for row in ROWS])


def assert_same(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)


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
    model = tiny_omni.make_model()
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
    video = {"video_target_num_patches": 36, "norm_mean": [0.1, 0.2, 0.3]}
    adapters = {
        "attention": save_adapter(folder / "a", base, [*attention, helpers.IN_PROJ]),
        "projector": save_adapter(folder / "b", base, [attention[1], "mlp1.1"], [*mamba, scale], seed=1),
        "experts": save_adapter(folder / "c", base, experts, [router_bias]),
        "processor": save_adapter(folder / "d", base, [helpers.IN_PROJ], seed=2, video_preprocessor_config=video),
    }
    (adapters["processor"] / "chat_template.jinja").write_text("Be brief.\n" + tiny_omni.CHAT_TEMPLATE)
    return {name: {"adapter_path": path} for name, path in adapters.items()} | {
        "none": {},
        "audio scale": {"audio_scale_input": True},
        "relu": {"vision_projector_activation": "relu"},
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_variant_gives_the_logits_of_a_load_of_its_own(base, runs, device, dtype):
    own = {name: Running(base, device, dtype, **values).logits() for name, values in runs.items()}
    assert len({logits[0].sum().item() for logits in own.values()}) == len(runs)
    running = Running(base, device, dtype, **runs["attention"])
    variants = {name: running.variant(**values) for name, values in runs.items()}

    assert_same(running.logits(), own["attention"])  # making variants changed nothing
    for name in ("projector", "attention", "experts", "audio scale", "processor", "relu", "none", "experts"):
        assert_same(running.logits(variants[name]), own[name])
    assert_same(running.logits(running.first), own["attention"])


def test_after_a_failure_midway_any_variant_is_right(base, runs, device, monkeypatch):
    running, copy_to, written = Running(base, device, **runs["attention"]), Weight.copy_to, []
    expected, broken = running.logits(), running.variant(**runs["projector"])

    def fail_midway(weight, *arguments):
        copy_to(weight, *arguments)
        written.append(weight)
        if len(written) == 5:
            raise OSError("gone")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):
        patch.setattr(Weight, "copy_to", fail_midway)
        broken.apply()
    assert_same(running.logits(running.first), expected)


def test_only_what_the_last_or_the_next_adapter_edits_is_written(base, runs, monkeypatch):
    running, written = Running(base, **runs["attention"]), []
    monkeypatch.setattr(Weight, "copy_to", lambda *_: written.append(1))
    counts = []
    for name in ("attention", "experts", "none", "audio scale"):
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
        save_adapter(tmp_path / "mel", base, ["mlp1.1"], processor_config={"feature_extractor": {"preemphasis": 0.5}}),
    ]
    pairs = set()
    for values in (*runs.values(), *({"adapter_path": adapter} for adapter in adapters)):
        model, box = running.variant(**values), Features()
        running.logits(model, replace(running.job(model), features=box))
        pairs.add((model.towers, box.to(device).cpu().numpy().tobytes()))
    assert len(pairs) == len({towers for towers, _ in pairs}) == len({features for _, features in pairs}) == 9


def test_features_from_a_box_give_the_same_logits(base, runs, device, monkeypatch):
    monkeypatch.setattr(host_copy, "PAGE_BYTES", 1024)
    running, box = Running(base, device), Features()
    assert (bool(box), box.nbytes) == (False, 0)
    running.logits(job=replace(running.job(running.first), features=box))
    assert box.to(device).nbytes <= box.nbytes < box.to(device).nbytes + 1024

    other = running.variant(**runs["attention"])

    def from_the_box(clip):
        prompts = other.prompter.for_clip(clip)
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


@pytest.mark.parametrize("host_bytes", [1 << 20, 5000], ids=["in memory", "partly on disk"])
def test_hf_vlm_with_a_tied_head(device, tmp_path, monkeypatch, host_bytes):
    monkeypatch.setattr(base_tensors, "MAX_HOST_BYTES", host_bytes)
    model, processor = tiny_vlms.make_smolvlm()
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = True
    model.get_input_embeddings().weight = model.lm_head.weight
    base, attention = tiny_vlms.save(tmp_path / "base", model, processor), "model.text_model.layers.0.self_attn"
    factors = {"lm_head": helpers.low_rank((272, 32)), f"{attention}.q_proj": helpers.low_rank((32, 32))}
    head = helpers.save_adapter(tmp_path / "head", factors)
    factors = {f"{attention}.{part}_proj": helpers.low_rank((32, 32), seed=1) for part in "qo"}
    other = helpers.save_adapter(tmp_path / "other", factors)
    (other / "chat_template.jinja").write_text("Be brief.\n" + processor.chat_template)
    runs = [{"model_name": "hf_vlm"} | ({"adapter_path": path} if path else {}) for path in (other, head, None)]

    own = [Running(base, device, **values).logits() for values in runs]
    assert len({logits[0].sum().item() for logits in own}) == len(runs)
    running = Running(base, device, **runs[0])
    assert running.engine._model.lm_head.weight is running.engine._model.get_input_embeddings().weight
    for number in (1, 0, 2, 1, 2):
        assert_same(running.logits(running.variant(**runs[number])), own[number])
