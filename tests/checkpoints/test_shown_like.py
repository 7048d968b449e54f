"""A base that is shown its clips as an adapter is."""

import json
import shutil

import pytest

from avlm.errors import RefusedError
from avlm.families.sources import how_shown
from tests.checkpoints import helpers
from tests.support import tiny_omni, tiny_vlms
from tests.support.inputs import make_spec

VIDEO = "video_preprocessor_config.json"


@pytest.fixture
def trained(adapter):
    """It differs from its base in every way that it can."""
    (adapter.parent / "config.yaml").write_text("dataset: {video_sample_fps: 4, max_video_frames: 6}")
    (adapter / VIDEO).write_text(json.dumps({"video_target_num_patches": 36, "norm_mean": [0.1, 0.2, 0.3]}))
    (adapter / "processor_config.json").write_text(json.dumps({"feature_extractor": {"preemphasis": 0.5}}))
    (adapter / "generation_config.json").write_text(json.dumps({"repetition_penalty": 2.0}))
    (adapter / "automodel_peft_config.json").write_text("{}")
    (adapter / "chat_template.jinja").write_text("Be brief.\n" + tiny_omni.CHAT_TEMPLATE)
    return adapter


def test_it_takes_the_frame_and_processor_settings_and_nothing_else(native, original, trained):
    loaded = helpers.run_loader(native, shown_like=trained, engine="plain", max_video_frames=9)
    prompter, model = loaded.prompter, loaded.start_engine()._model
    video = prompter.processor.video_processor
    assert (prompter.spec.view.video_fps, prompter.spec.view.max_video_frames) == (4, 9)
    assert (video.video_target_num_patches, list(video.norm_mean)) == (36, [0.1, 0.2, 0.3])
    assert prompter.processor.feature_extractor.preemphasis == 0.5

    helpers.assert_same_weights(model, original)
    assert (model.audio_tower.input_scale, prompter.sampling.repetition_penalty) == (1, 1)
    assert prompter.processor.chat_template == tiny_omni.CHAT_TEMPLATE


def test_hf_vlm_takes_them_too(adapter, tmp_path):
    model, processor = tiny_vlms.make_smolvlm()
    base = tiny_vlms.save(tmp_path / "base", model, processor)
    processor.video_processor.image_mean, processor.chat_template = [0.1, 0.2, 0.3], "another"
    processor.save_pretrained(adapter)
    shown = helpers.run_loader(base, model_name="hf_vlm", shown_like=adapter).prompter.processor
    assert list(shown.video_processor.image_mean) == [0.1, 0.2, 0.3]
    assert shown.chat_template != "another"


def test_only_the_processor_settings_tell_two_apart(native, trained, tmp_path):
    def marks(path):
        sources = helpers.find_sources(make_spec(model_path=native, shown_like=path))
        assert how_shown(sources) == how_shown(helpers.find_sources(make_spec(model_path=native, adapter_path=path)))
        return how_shown(sources), sources.fingerprints()["shown_like"]

    later = shutil.copytree(trained, tmp_path / "later")
    helpers.edit_json(later / "adapter_config.json", lambda config: config.update(lora_alpha=1))
    (later / "chat_template.jinja").unlink()
    assert marks(later) == marks(trained)
    helpers.edit_json(later / VIDEO, lambda config: config.update(video_target_num_patches=64))
    assert not set(marks(later)) & set(marks(trained))

    (later / VIDEO).unlink()
    shutil.copy(native / "processor_config.json", later)
    alone = helpers.find_sources(make_spec(model_path=native))
    assert (marks(later)[0], None) == (how_shown(alone), alone.fingerprints()["shown_like"])


def test_it_is_refused_with_an_adapter_and_by_an_export(native, adapter, tmp_path):
    with pytest.raises(RefusedError, match="for a run without an adapter"):
        helpers.run_loader(native, shown_like=adapter, adapter_path=adapter)
    with pytest.raises(RefusedError, match="an export has no use for shown_like"):
        helpers.export_spec(make_spec(model_path=native, shown_like=adapter), tmp_path / "out")
