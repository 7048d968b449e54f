import shutil

import pytest
from safetensors.torch import load_file

from avlm.checkpoints import fingerprint
from avlm.inference.common.models.sources import find_sources
from tests.checkpoints.helpers import edit_json, edit_tensors
from tests.support.inputs import make_settings


def fingerprints(model_path, **values):
    return find_sources(make_settings(model_path=model_path, **values)).fingerprints()


@pytest.fixture(params=["whole", "sampled"])
def file_size(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(fingerprint, "WHOLE_BYTES", 50_000)
        monkeypatch.setattr(fingerprint, "SAMPLE_BYTES", 64)


def test_a_copy_matches(native, own_copy, adapter, tmp_path, file_size):
    moved = shutil.copytree(adapter, tmp_path / "moved")
    assert fingerprints(native, adapter_path=adapter) == fingerprints(own_copy, adapter_path=moved)


def test_training_any_one_tensor_shows(own_copy, file_size):
    path, seen = own_copy / "model.safetensors", {fingerprints(own_copy)["weights"]}
    names = sorted(load_file(path))[::9]
    for name in names:
        edit_tensors(path, lambda tensors, name=name: tensors[name].add_(1))
        seen.add(fingerprints(own_copy)["weights"])
    assert len(seen) == 1 + len(names)


def test_a_changed_adapter_or_processor_shows(own_copy, adapter):
    first = fingerprints(own_copy, adapter_path=adapter)
    edit_json(adapter / "adapter_config.json", lambda config: config.update(lora_alpha=9))
    second = fingerprints(own_copy, adapter_path=adapter)
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: next(iter(tensors.values())).neg_())
    (own_copy / "chat_template.jinja").write_text("another")
    third = fingerprints(own_copy, adapter_path=adapter)

    assert first["weights"] == second["weights"] != third["weights"]
    assert len({first["adapter"], second["adapter"], third["adapter"]}) == 3
