"""`trust_remote_code`, on stand-in code: the published model's own code has never run here."""

import pytest

from avlm.engine.jobs import ClipJob
from avlm.errors import RefusedError
from tests.checkpoints.helpers import CLIP, QUESTIONS, copy_without_weights, edit_json, edit_tensors, load, run_loader
from tests.support.engines import answer_all
from tests.support.inputs import question_row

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
def code(native, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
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


def prompts_and_answers(loaded):
    clip = loaded.prompter.for_clip(CLIP)
    requests = [clip.prompt(question_row(index, question)).request for index, question in enumerate(QUESTIONS)]
    outcomes = answer_all(loaded.start_engine(), [ClipJob(requests, clip.media)])
    assert not any(outcome.error for outcome in outcomes.values())
    return [(request.tokens.tolist(), outcomes[request.index].tokens) for request in requests]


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
