import os
import shutil

import pytest
from safetensors.torch import load_file

from avlm.checkpoints import fingerprint
from tests.checkpoints.helpers import edit_json, edit_tensors, find_sources
from tests.checkpoints.test_automodel import STEP, TORCH_SAVE
from tests.checkpoints.test_megatron import DIST, LORA
from tests.support import tiny_vlms
from tests.support.inputs import make_spec


def fingerprints(model_path, **values):
    return find_sources(make_spec(model_path=model_path, **values)).fingerprints()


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


STRAYS = ("notes.txt", "eval_results.json", "README.md")


def add_strays(folder, names=STRAYS):
    for name in names:
        (folder / name).write_text(name)


def test_strays_do_not_count(own_copy, adapter):
    before = fingerprints(own_copy, adapter_path=adapter)
    for folder in (own_copy, adapter):
        add_strays(folder, (*STRAYS, "trainer_state.json", "eval_config.json", "plot.py", "prompt.jinja"))
    assert fingerprints(own_copy, adapter_path=adapter) == before


@pytest.mark.parametrize("family", ["omni", "smolvlm"])
def test_every_file_that_transformers_saves_counts(own_copy, tmp_path, family):
    folder = own_copy if family == "omni" else tiny_vlms.save(tmp_path / "vlm", *tiny_vlms.make_smolvlm())
    loader = "nemotron_omni_hf" if family == "omni" else "hf_vlm"
    files, seen = list(folder.iterdir()), {fingerprints(folder, model_name=loader)["weights"]}
    for path in files:
        path.write_bytes(path.read_bytes() + b" ")
        seen.add(fingerprints(folder, model_name=loader)["weights"])
    assert len(seen) == 1 + len(files) > 5


def test_remote_code_counts_with_the_files_that_it_names(own_copy):
    remote = {"trust_remote_code": True, "engine": "plain"}
    (own_copy / "modeling.py").write_text("LABELS = 'labels.txt'")
    first = fingerprints(own_copy, **remote)
    add_strays(own_copy)
    assert fingerprints(own_copy, **remote) == first
    add_strays(own_copy, ["labels.txt"])
    second = fingerprints(own_copy, **remote)
    (own_copy / "modeling.py").write_text("LABELS = 'labels.txt'  # changed")
    assert first != second != fingerprints(own_copy, **remote)


def test_all_of_a_plug_ins_files_count_but_notes_and_runs(tmp_path):
    values = {"model_name": "acme", "base_output_dir": tmp_path / "runs"}
    add_strays(tmp_path, ["head.pt"])
    first = fingerprints(tmp_path, **values)
    (tmp_path / "runs/infer").mkdir(parents=True)
    add_strays(tmp_path, [*STRAYS, "runs/infer/run_info.json"])
    assert fingerprints(tmp_path, **values) == first
    add_strays(tmp_path, ["labels.txt"])
    assert fingerprints(tmp_path, **values) != first


# What avlm at d951f5e computed for the folders of `folders_of_format_1`.
RECORDED = {
    "hf": {
        "weights": "c7e8d8aaa18ecd9ba5ea89b4303d83f368b6f0f51b6f906e8806288c19766770",
        "adapter": "8425be01beffbefe79a48e1068be3cbf6af3169b81eae101a8eff57fbfe9cea8",
    },
    "megatron": {
        "weights": "4ab4c7d60263fd544a2544c17473d0df2c8e185e6804053585fa396e69985f9d",
        "adapter": "49ff4d8da1bed26f4d1c310c3d8b7708a96a2854e5ba51474920ce1f78fcfa9f",
    },
    "plug-in": {
        "weights": "7090eca4038fdeb0c62f4cb90d53b933454d7bf09324931b5ade345d14676f88",
        "adapter": "8425be01beffbefe79a48e1068be3cbf6af3169b81eae101a8eff57fbfe9cea8",
    },
}


def folders_of_format_1(kind, tiny, folder):
    """The settings of a model that has strays beside its weights, and the file to change to make it another."""
    if kind == "megatron":
        model = shutil.copytree(tiny / "megatron" / DIST, folder / "model")
        adapter = shutil.copytree(tiny / "megatron" / LORA, folder / "adapter")
        values = {"model_name": "nemotron_omni_mbridge", "hf_model_path": tiny / "config-only"}
        model, adapter = (next(place.rglob("run_config.yaml")).parent for place in (model, adapter))
    else:
        model, adapter = shutil.copytree(tiny / "published", folder / "model"), folder / "adapter"
        adapter.mkdir()
        (adapter / "adapter_config.json").write_text("{}")
        add_strays(adapter, ["adapter_model.safetensors"])
        values = {"model_name": "acme"} if kind == "plug-in" else {}
    for place in (model, adapter):
        add_strays(place)
    read = model / ("run_config.yaml" if kind == "megatron" else "config.json")
    return {"model_path": model, "adapter_path": adapter, **values}, read


@pytest.mark.parametrize("kind", RECORDED)
def test_fingerprints_of_format_1_hold_beside_old_and_new_strays(tiny, tmp_path, kind):
    values, read = folders_of_format_1(kind, tiny, tmp_path)

    def unchanged():
        return find_sources(make_spec(**values)).unchanged_since_format_1(RECORDED[kind])

    assert unchanged() == ["weights", "adapter"]
    for folder in (values["model_path"], values["adapter_path"]):
        add_strays(folder, ["old_results.json"])
        os.utime(folder / "old_results.json", (0, 0))  # as a copy that keeps its time
    assert unchanged() == ["weights", "adapter"]
    (values["model_path"] / "old_results.json").unlink()
    for folder in (values["model_path"], values["adapter_path"]):
        for name in STRAYS:
            os.utime(folder / name, (1, 1))
    add_strays(values["model_path"], [f"{number}_results.json" for number in range(40)])
    assert unchanged() == ["weights", "adapter"]

    read.write_text(read.read_text() + "\n")
    assert unchanged() == ["adapter"]
    (values["adapter_path"] / "chat_template.jinja").write_text("another")
    assert unchanged() == []


def test_each_tensor_and_the_recipe_of_torch_save_count(automodel, tmp_path, file_size):
    step = shutil.copytree(automodel / TORCH_SAVE / STEP, tmp_path / "step")
    values = {"model_path": step, "hf_model_path": automodel / "base"}
    saved = find_sources(make_spec(**values)).checkpoint.torch_save
    seen = {fingerprints(**values)["weights"]}
    chunks = [entry.chunks[0] for entry in saved.weights.values()][::20]
    for chunk in chunks:
        with chunk.path.open("r+b") as file:
            file.seek(chunk.span.start)
            file.write(bytes(len(chunk.span)))
        seen.add(fingerprints(**values)["weights"])
    with (step / "config.yaml").open("a") as file:
        file.write("\n")
    seen.add(fingerprints(**values)["weights"])
    assert len(seen) == 2 + len(chunks) > 5
