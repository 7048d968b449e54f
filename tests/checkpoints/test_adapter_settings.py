"""Processor settings and a generation config beside an adapter replace the base's."""

import json
import shutil

import pytest
import torch
import transformers

from avlm.console import collect_warnings
from avlm.errors import RefusedError
from avlm.families.loaded import Placement
from avlm.families.stock.loader import load_plug_in
from tests.checkpoints.helpers import CLIP, edit_json, low_rank, run_loader, save_adapter, trained_settings
from tests.checkpoints.test_export import export
from tests.support import tiny_vlms
from tests.support.inputs import question_row

CPU = Placement(torch.device("cpu"), torch.float32)


def shown(loaded):
    """The tokens and media that the model gets."""
    clip = loaded.prompter.for_clips(CLIP)
    return {"tokens": torch.tensor(clip.prompt(question_row(0, "Who?")).request.tokens), **clip.media}


def is_same(ours, theirs):
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


def in_format_1(**values):
    with collect_warnings() as warnings:
        loaded = run_loader(**values, continues_format_1=True)
    return loaded, [warning.message for warning in warnings if warning.affects_scores]


@pytest.mark.parametrize(
    "part, change",
    [
        ("video_processor", {"norm_mean": [0.1, 0.2, 0.3]}),
        ("video_processor", {"video_maintain_aspect_ratio": False}),
        ("feature_extractor", {"preemphasis": 0.5}),
    ],
)
def test_omni_takes_the_adapters_processor_settings(native, own_copy, adapter, part, change):
    edit_json(own_copy / "processor_config.json", lambda config: config[part].update(change))
    before, expected = (shown(run_loader(base, engine="plain")) for base in (native, own_copy))
    shutil.copy(own_copy / "processor_config.json", adapter)
    values = {"model_path": native, "adapter_path": adapter, "engine": "plain"}
    assert is_same(shown(run_loader(**values)), expected) and not is_same(before, expected)
    loaded, (warning,) = in_format_1(**values)
    assert is_same(shown(loaded), before) and str(adapter / "processor_config.json") in warning


def test_the_bases_settings_in_another_layout_are_no_change(native, published, adapter):
    for name in ("processor_config.json", "generation_config.json"):
        shutil.copy(native / name, adapter)
    assert in_format_1(model_path=native, adapter_path=adapter)[1] == []
    (adapter / "generation_config.json").unlink()
    assert in_format_1(model_path=published, adapter_path=adapter)[1] == []


@pytest.fixture
def qwen(tmp_path):
    model, processor = tiny_vlms.make_qwen2_vl()
    adapter = save_adapter(tmp_path / "qwen-lora", {"lm_head": low_rank(model.lm_head.weight.shape)})
    base = tiny_vlms.save(tmp_path / "qwen", model, processor)
    return {"model_path": base, "adapter_path": adapter, "model_name": "hf_vlm", "engine": "plain"}


def test_other_video_models_and_plug_ins_take_them_too(qwen, tmp_path):
    before = shown(run_loader(**qwen))
    model, processor = tiny_vlms.make_qwen2_vl()
    processor.video_processor.size = {"shortest_edge": 784, "longest_edge": 1568}
    processor.save_pretrained(qwen["adapter_path"])
    trained = transformers.AutoProcessor.from_pretrained(qwen["adapter_path"])
    expected = tiny_vlms.stock_inputs(trained, CLIP, "Who?")["pixel_values_videos"]
    assert expected.shape != before["pixel_values_videos"].shape

    as_plug_in = trained_settings(**qwen | {"model_name": "mine"})
    for loaded in (
        run_loader(**qwen),
        run_loader(export(tmp_path / "out", **qwen), model_name="hf_vlm", engine="plain"),
        load_plug_in(lambda *_, **__: tiny_vlms.make_qwen2_vl(), *as_plug_in, CPU),
    ):
        assert shown(loaded)["pixel_values_videos"].equal(expected)
    loaded, (warning,) = in_format_1(**qwen)
    assert is_same(shown(loaded), before) and "processor_config.json" in warning

    processor.video_processor = object()
    with pytest.raises(RefusedError, match=r"processor_config\.json has other settings"):
        load_plug_in(lambda *_, **__: (model, processor), *as_plug_in, CPU)


def test_image_settings_serve_video_only_where_it_has_none(qwen):
    before = shown(run_loader(**qwen))
    _, processor = tiny_vlms.make_qwen2_vl()
    processor.image_processor.save_pretrained(qwen["adapter_path"])
    edit_json(qwen["adapter_path"] / "preprocessor_config.json", lambda config: config.update(image_mean=[0, 0, 0]))
    assert is_same(shown(run_loader(**qwen)), before)

    (qwen["model_path"] / "processor_config.json").unlink()
    processor.image_processor.save_pretrained(qwen["model_path"])
    assert list(run_loader(**qwen).prompter.processor.video_processor.image_mean) == [0, 0, 0]


def test_the_processors_own_settings_are_taken(tmp_path):
    model, processor = tiny_vlms.make_smolvlm()
    base = tiny_vlms.save(tmp_path / "base", model, processor)
    adapter = save_adapter(tmp_path / "lora", {"lm_head": low_rank(model.lm_head.weight.shape)})
    processor.image_seq_len = 1
    processor.save_pretrained(adapter)
    assert run_loader(base, adapter_path=adapter, model_name="hf_vlm").prompter.processor.image_seq_len == 1


@pytest.mark.parametrize("family", ["omni", "qwen"])
def test_the_adapters_generation_config_is_used_and_keeps_the_bases_end(native, adapter, qwen, tmp_path, family):
    values = qwen if family == "qwen" else {"model_path": native, "adapter_path": adapter, "engine": "plain"}

    def decoding(loaded):
        return loaded.prompter.stop_ids, loaded.start_engine()._model.generation_config.repetition_penalty

    before = decoding(run_loader(**values))
    (path := values["adapter_path"] / "generation_config.json").write_text(
        json.dumps({"eos_token_id": 99, "repetition_penalty": 1.5})
    )
    exported = values | {"model_path": export(tmp_path / "out", **values), "adapter_path": None}
    assert decoding(run_loader(**values)) == decoding(run_loader(**exported)) == (before[0] | {99}, 1.5)
    loaded, (warning,) = in_format_1(**values)
    assert decoding(loaded) == before and str(path) in warning

    path.write_text("{")
    with pytest.raises(RefusedError, match=r"generation_config\.json"):
        run_loader(**values)
