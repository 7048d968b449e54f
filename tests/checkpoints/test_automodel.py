"""Checkpoints that NeMo AutoModel wrote, against the logits that it computed."""

import os
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from avlm.console import collect_warnings
from avlm.engine.jobs import ClipJob
from avlm.errors import RefusedError
from tests.checkpoints.helpers import edit_json, edit_tensors, load, run_loader, trained_settings
from tests.checkpoints.test_export import export, stock_model
from tests.support import tiny_vlms
from tests.support.engines import LogitsLog, answer_all
from tests.support.inputs import question_row

SFT, SHARDS, TORCH_SAVE, LORA = "v05_sft_cons", "v07_sft_shards", "v07_sft_dcp", "v05_lora_ref"
CHECKPOINTS = [SFT, SHARDS, TORCH_SAVE, LORA, "v05_lora_experts", "v07_lora_experts", "v07_lora_rankscaled"]
STEP = "epoch_0_step_9"
POSITIONS = 8  # the last ones, for which AutoModel's logits were kept
TOLERANCE = 1e-3


@pytest.fixture
def paths(automodel):
    """The settings for a fixture by its name, or for a changed copy of it."""

    def paths(name, folder=None):
        folder, base = folder or automodel / name, automodel / "base"
        return (
            {"model_path": base, "adapter_path": folder}
            if "lora" in name
            else {"model_path": folder, "hf_model_path": base}
        )

    return paths


@pytest.fixture
def step(automodel, tmp_path):
    return lambda name: shutil.copytree(automodel / name / STEP, tmp_path / name)


@pytest.fixture
def error(automodel):
    """The largest relative distance of a position's logits from AutoModel's."""

    def error(logits, name, kind="omni"):
        expected = load_file(automodel / f"logits/{name}.safetensors")[kind].view(POSITIONS, -1)
        return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).max())

    return error


@pytest.fixture
def fast_logits(automodel):
    def fast_logits(**values):
        inputs, loaded, log = load_file(automodel / "inputs.safetensors"), run_loader(**values), LogitsLog()
        video = loaded.prompter.processor.video_processor
        frames = (
            inputs["frames"].permute(0, 2, 3, 1) * torch.tensor(video.norm_std) + torch.tensor(video.norm_mean)
        ) * 255
        loaded.prompter.frame_size = lambda height, width: (height, width)  # they have their size already
        loaded.apply()
        mask = torch.ones(inputs["mel"].shape[:2], dtype=torch.bool)
        media = {"frames": frames, "input_features": inputs["mel"], "input_features_mask": mask}
        tokens = inputs["omni"][0].numpy()
        prompt, script = tokens[: 1 - POSITIONS], [*tokens[1 - POSITIONS :].tolist(), 0]
        request = loaded.prompter.request(question_row(0, ""), prompt, len(prompt) - 1, opens_thought=False)
        request = replace(request, script=script)
        request = replace(request, is_complete=lambda generated: len(generated) == POSITIONS)
        engine = loaded.start_engine(log)
        assert engine.description.startswith("fast")
        (outcome,) = answer_all(engine, [ClipJob([request], media)]).values()
        assert outcome.error is None
        return log.of(outcome)

    return fast_logits


@pytest.fixture
def logits_of(automodel):
    @torch.no_grad()
    def logits_of(model):
        inputs = load_file(automodel / "inputs.safetensors")
        media = {"pixel_values_videos": inputs["frames"].view(1, 2, 6, 96, 160), "input_features": inputs["mel"]}
        return model(inputs["omni"], **media).logits[0, -POSITIONS:]

    return logits_of


def scale_of(**values):
    settings, _ = trained_settings(**values)
    return settings.weights.audio_scale_input


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_run_and_an_export_give_automodels_logits(paths, fast_logits, logits_of, error, tmp_path, name):
    folder = export(tmp_path / "out", **paths(name), dtype="float32")
    errors = {
        "fast": error(fast_logits(**paths(name)), name),
        "export in transformers": error(logits_of(stock_model(folder)), name),
        "export on fast": error(fast_logits(model_path=folder), name),
    }
    print(name, errors)
    assert max(errors.values()) < TOLERANCE


@pytest.mark.parametrize("values", [{"audio_scale_input": False}, {"preprocessing": "legacy"}], ids=str)
@pytest.mark.parametrize("name", [SFT, LORA])
def test_the_published_tower_can_be_asked_for(paths, fast_logits, logits_of, error, tmp_path, name, values):
    with collect_warnings() as warnings:
        assert error(fast_logits(**paths(name), **values), name, "omni_unscaled") < TOLERANCE
    assert [(w.affects_scores, "but was trained with true" in w.message) for w in warnings] == [(True, True)]
    folder = export(tmp_path / "out", **paths(name), **values, dtype="float32")
    for model in (stock_model(folder), load(folder).model):
        assert error(logits_of(model), name, "omni_unscaled") < TOLERANCE


def test_a_format_1_run_keeps_the_published_tower_and_is_told(paths, fast_logits, error):
    with collect_warnings() as warnings:
        assert error(fast_logits(**paths(SFT), continues_format_1=True), SFT, "omni_unscaled") < TOLERANCE
    assert [(w.affects_scores, "but was trained with true" in w.message) for w in warnings] == [(True, True)]
    assert scale_of(**paths(SFT), continues_format_1=True) is None


def test_the_plain_engine_has_the_tower_too_and_the_run_says_so(paths, logits_of, error):
    loaded = load(**paths(LORA), preprocessing="legacy", audio_scale_input=True)
    assert error(logits_of(loaded.model), LORA) < TOLERANCE
    shown = load(**paths(LORA)).details["audio tower"]
    assert "scale_input true" in shown and "automodel_peft_config.json" in shown and "vLLM" in shown


def test_a_checkpoint_of_another_writer_keeps_the_published_tower(native, automodel, tmp_path):
    named_like_a_step = shutil.copytree(automodel / "base", tmp_path / "automodel" / STEP / "model/consolidated")
    for folder in (native, automodel / "base", named_like_a_step):
        loaded = load(folder)
        assert loaded.model.audio_tower.input_scale == 1
        assert loaded.details["audio tower"] == f"scale_input false (from {folder / 'config.json'})"
        assert scale_of(model_path=folder) is None


def test_automodels_weights_are_known_wherever_they_lie(automodel, tmp_path):
    consolidated = automodel / SFT / STEP / "model/consolidated"
    places = [
        automodel / SFT / STEP,
        consolidated.parent,
        consolidated,
        shutil.copytree(consolidated, tmp_path / "best"),
    ]
    assert [scale_of(model_path=place) for place in places] == [True] * 4


@pytest.mark.parametrize("name", [SFT, SHARDS, TORCH_SAVE, LORA])
def test_force_hf_trained_the_published_tower(paths, step, name):
    recipe = (folder := step(name)) / "config.yaml"
    for text, expected in [("model: {force_hf: false}", True), ("model: {force_hf: True}", None)]:
        recipe.write_text(text)
        assert scale_of(**paths(name, folder)) is expected
    recipe.write_text("model: [")
    frames = {"video_fps": 2, "max_video_frames": 8, "resize": False}
    with pytest.raises(RefusedError, match=r"(?s)config.yaml.*set audio_scale_input"):
        scale_of(**paths(name, folder), **frames)
    assert scale_of(**paths(name, folder), **frames, audio_scale_input=True) is True


def test_the_last_training_decides(automodel, tiny, step, adapter, tmp_path):
    foreign = step(LORA)
    (foreign / "model/automodel_peft_config.json").rename(adapter / "automodel_peft_config.json")
    with collect_warnings() as warnings:
        assert scale_of(model_path=automodel / SFT, adapter_path=foreign, allow_adapter_on_sft=True) is None
    assert ["AutoModel wrote its base" in warning.message for warning in warnings] == [True]

    base = {"model_path": tiny / "megatron/b08_dist_base_tp2ep1etp2", "hf_model_path": tiny / "config-only"}
    assert scale_of(**base, adapter_path=adapter) is True
    scaled = export(tmp_path / "out", **base, audio_scale_input=True)
    assert load(scaled).model.audio_tower.input_scale > 1
    assert scale_of(model_path=scaled, adapter_path=tiny / "megatron/b08_dist_loraall_tp2ep2etp1") is False


def test_a_model_without_the_tower_refuses_the_key_and_needs_none(own_copy, adapter, tmp_path):
    (adapter / "automodel_peft_config.json").write_text("{}")
    other = tiny_vlms.save(tmp_path / "vlm", *tiny_vlms.make_smolvlm())
    assert scale_of(model_path=other, adapter_path=adapter, model_name="hf_vlm") is None
    with pytest.raises(RefusedError, match="audio_scale_input"):
        scale_of(model_path=other, model_name="hf_vlm", audio_scale_input=False)
    edit_json(own_copy / "config.json", lambda config: config.pop("audio_config"))
    assert scale_of(model_path=own_copy, adapter_path=adapter) is None
    with pytest.raises(RefusedError, match="audio tower, which this model lacks"):
        scale_of(model_path=own_copy, audio_scale_input=True)


def test_a_smaller_expert_rank_needs_moe_rank_scaling(paths, step):
    folder = step(name := "v07_lora_rankscaled")
    edit_json(folder / "model/automodel_peft_config.json", lambda config: config.update(moe_rank_scaling=False))
    with pytest.raises(RefusedError, match="says rank 4"):
        load(**paths(name, folder))


def test_torch_save_takes_its_patches_from_the_recipe_and_names_what_it_lacks(paths, step, automodel):
    values = paths(TORCH_SAVE, folder := step(TORCH_SAVE))
    (folder / "config.yaml").write_text("processor: {video_target_num_patches: 48}")
    assert load(**values).processor.video_processor.video_target_num_patches == 48
    with pytest.raises(RefusedError, match="set hf_model_path"):
        load(folder)
    with pytest.raises(RefusedError, match="torch_save format, which transformers can't read"):
        load(**values, trust_remote_code=True)
    with pytest.raises(RefusedError, match="torch_save format; give it as model_path"):
        load(automodel / "base", adapter_path=folder)


def test_nothing_in_a_torch_save_checkpoint_runs(paths, step, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "it ran"),)

    ((folder := step(TORCH_SAVE)) / "model/.metadata").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(RefusedError, match=r"\.metadata is damaged"):
        load(**paths(TORCH_SAVE, folder))
    assert not (tmp_path / "it ran").exists()


def with_conv_biases(automodel, folder, size):
    """The base as transformers 4 saves it: with biases that its config denies."""

    def add(tensors):
        for name in [name for name in tensors if ".conv." in name and "conv" in name.split(".")[-2]]:
            tensors[name.replace(".weight", ".bias")] = size * torch.linspace(-1, 1, len(tensors[name]))

    shutil.copytree(automodel / "base", folder)
    edit_tensors(next(folder.glob("*.safetensors")), add)
    return folder


def test_extra_convolution_biases_are_applied_as_in_the_model_that_saved_them(
    automodel, fast_logits, logits_of, tmp_path
):
    folder = with_conv_biases(automodel, tmp_path / "biased", 3)
    oracle = stock_model(export(tmp_path / "plain", model_path=automodel / "base", dtype="float32"))
    without, stored = logits_of(oracle), load_file(next(folder.glob("*.safetensors")))
    for name, module in oracle.audio_tower.named_modules(prefix="sound_encoder.encoder"):
        if isinstance(module, torch.nn.Conv1d):
            module.bias = torch.nn.Parameter(stored[f"{name}.bias"])
    expected = logits_of(oracle)

    assert (expected - without).abs().max() > 1e-2
    torch.testing.assert_close(fast_logits(model_path=folder), expected, atol=1e-4, rtol=0)
    exported = stock_model(export(tmp_path / "out", model_path=folder, dtype="float32"))
    torch.testing.assert_close(logits_of(exported), expected, atol=1e-4, rtol=0)


def test_convolution_biases_that_had_no_effect_are_left_out(automodel, fast_logits, error, tmp_path):
    zeros = load(with_conv_biases(automodel, tmp_path / "zeros", 0))
    assert zeros.model.audio_tower.layers[0].conv.depthwise_conv.bias is None
    assert zeros.details["convolution biases"].startswith("6 left out")
    biased = with_conv_biases(automodel, tmp_path / "biased", 3)  # AutoModel's tower has no place for them
    assert error(fast_logits(model_path=biased, adapter_path=automodel / LORA), LORA) < TOLERANCE
