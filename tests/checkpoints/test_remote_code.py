"""`trust_remote_code`, on stand-in code: the published model's own code has never run here."""

import shutil
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from transformers import dynamic_module_utils

from avlm.engine.jobs import ClipJob
from avlm.errors import RefusedError, RowError
from tests.checkpoints.helpers import CLIP, QUESTIONS, copy_without_weights, edit_json, edit_tensors, load, run_loader
from tests.engine.running import assert_each_is_a_load_of_its_own
from tests.support.engines import answer_all
from tests.support.forked_ranks import Launcher
from tests.support.inputs import hf_row, make_spec, write_clip, write_rows
from tests.support.several_media import image, row_of, silent, sound, unseen

STAND_IN = """
from transformers.models import nemotron_h_omni as omni


class Config(omni.NemotronH_Omni_Reasoning_V3_Config):
    pass


class Model(omni.NemotronH_Omni_Reasoning_V3):
    config_class = Config


class Processor(omni.NemotronH_Omni_Reasoning_V3Processor):
    def __call__(self, *arguments, **options):
        return {**super().__call__(*arguments, **options), "num_patches": [1]}
"""


@pytest.fixture
def code(native, tmp_path):
    folder = copy_without_weights(native, tmp_path / "code")
    (folder / "stand_in.py").write_text(STAND_IN)
    classes = {"AutoConfig": "stand_in.Config", "AutoModel": "stand_in.Model"}
    edit_json(folder / "config.json", lambda config: config.update(auto_map=classes))
    edit_json(folder / "processor_config.json", lambda c: c.update(auto_map={"AutoProcessor": "stand_in.Processor"}))
    return folder


@pytest.fixture
def weights(own_copy, original):
    """Remote code names its modules as its checkpoints name their tensors."""
    edit_tensors(
        own_copy / "model.safetensors", lambda tensors: (tensors.clear(), tensors.update(original.state_dict()))
    )
    edit_json(own_copy / "config.json", lambda config: config.update(video_pruning_rate=0.7))
    return own_copy


def prompts_and_answers(loaded, shown=CLIP):
    clip = loaded.prompter.for_clips(shown)
    requests = [clip.prompt(row_of([[shown]], question, index)).request for index, question in enumerate(QUESTIONS)]
    outcomes = answer_all(loaded.start_engine(), [ClipJob(requests, clip.media)])
    assert not any(outcome.error for outcome in outcomes.values())
    return [(request.tokens.tolist(), outcomes[request.key].tokens) for request in requests]


def test_remote_code_answers_as_the_native_model_with_an_adapter(weights, code, adapter):
    (adapter / "processor_config.json").write_text('{"image_processor": {"video_target_num_patches": 36}}')
    values = {"adapter_path": adapter, "engine": "plain", "max_new_tokens": 6}
    remote = run_loader(weights, hf_model_path=code, trust_remote_code=True, **values)
    ours = run_loader(weights, **values)

    model = remote.start_engine()._model
    assert (type(model).__name__, type(remote.prompter.processor).__name__) == ("Model", "Processor")
    expected = ours.start_engine()._model.state_dict()
    assert all(tensor.equal(expected[name]) for name, tensor in model.state_dict().items())
    assert prompts_and_answers(remote) == prompts_and_answers(ours)


def test_remote_code_takes_one_medium_of_any_kind(weights, code):
    values = {"engine": "plain", "max_new_tokens": 2}
    remote = run_loader(weights, hf_model_path=code, trust_remote_code=True, **values)
    ours = run_loader(weights, **values)
    for clip in (image(1), sound(2), unseen(silent(CLIP))):
        assert prompts_and_answers(remote, clip) == prompts_and_answers(ours, clip)
    with pytest.raises(RowError, match=r"several media \(video, image\), and remote code is given one"):
        remote.prompter.for_clips(CLIP, image(1))


def test_remote_code_has_the_audio_tower_that_automodel_trained(weights, code, adapter, original):
    (adapter / "automodel_peft_config.json").write_text("{}")
    remote = partial(load, weights, hf_model_path=code, trust_remote_code=True, adapter_path=adapter)
    assert remote().model.audio_tower.input_scale == original.config.audio_config.hidden_size**0.5
    assert remote(audio_scale_input=False).model.audio_tower.input_scale == 1


def test_runs_share_a_load_unless_their_adapters_differ(weights, code, adapter):
    (adapter / "processor_config.json").write_text('{"image_processor": {"video_target_num_patches": 36}}')
    remote = {"hf_model_path": code, "trust_remote_code": True, "engine": "plain"}
    runs = {"audio scale": {"audio_scale_input": True}, "as built": {}, "more patches": {"shown_like": adapter}}
    running = assert_each_is_a_load_of_its_own(weights, runs, **remote)
    with pytest.raises(RefusedError, match="a load of its own, as it has another adapter"):
        running.variant(adapter_path=adapter, **remote)


def copy_code_slowly(shared_cache):
    """Widens the moment in which a rank could see half of another's copy, and notes where each copy goes."""

    def copy(source, target):
        Path(target).write_text("raise ImportError('half a copy')")
        with (shared_cache / "targets").open("a") as targets:
            targets.write(f"{target}\n")
        time.sleep(0.2)
        copy_at_once(source, target)

    copy_at_once, shutil.copyfile = shutil.copyfile, copy
    dynamic_module_utils.HF_MODULES_CACHE = str(shared_cache)


def test_ranks_that_start_together_do_not_race_for_the_code_cache(weights, code, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [hf_row(write_clip(tmp_path / "clip.mp4"), "Who?")])
    remote = {"hf_model_path": code, "trust_remote_code": True, "engine": "plain", "max_new_tokens": 1, "device": "cpu"}
    settings = make_spec(model_path=weights, data_path=data, base_output_dir=tmp_path, **remote)
    with closing(Launcher()) as launcher:
        launcher.start(settings, 4, partial(copy_code_slowly, tmp_path), HF_MODULES_CACHE=tmp_path)
        assert launcher.finish() == [0] * 4
    assert len(set((tmp_path / "targets").read_text().splitlines())) >= 4


def test_remote_code_does_not_excuse_a_missing_tensor(weights, code):
    edit_tensors(weights / "model.safetensors", lambda tensors: tensors.pop("language_model.lm_head.weight"))
    with pytest.raises(RefusedError, match=r"nothing for .*lm_head"):
        load(weights, hf_model_path=code, trust_remote_code=True)


def test_code_runs_only_when_trusted(weights, code):
    (code / "stand_in.py").write_text("raise ImportError('it ran')")
    (weights / "config.json").unlink()
    assert type(load(weights, hf_model_path=code).model).__name__ == "NemotronH_Omni_Reasoning_V3"
    with pytest.raises(RefusedError, match="it ran"):
        load(weights, hf_model_path=code, trust_remote_code=True)


def test_trust_without_code_is_refused(native):
    with pytest.raises(RefusedError, match="there is no model code"):
        load(native, trust_remote_code=True)
