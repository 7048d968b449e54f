"""Many runs on one model that transformers or a plug-in loaded."""

import shutil
import tempfile

import pytest
import torch

from avlm.errors import RefusedError
from avlm.families import base_tensors
from avlm.families.loaded import Placement
from avlm.families.stock import loader
from tests.checkpoints import helpers
from tests.engine.running import CPU, Running, assert_each_is_a_load_of_its_own, assert_same
from tests.support import tiny_vlms

ATTENTION = "model.text_model.layers.0.self_attn"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its head is tied to its embeddings."""
    model, processor = tiny_vlms.make_smolvlm()
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = True
    model.get_input_embeddings().weight = model.lm_head.weight
    return tiny_vlms.save(tmp_path_factory.mktemp("base"), model, processor)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, (model, processor) = tmp_path_factory.mktemp("adapters"), tiny_vlms.make_smolvlm()

    def adapter(name, *modules):
        shapes = {module: model.get_submodule(module).weight.shape for module in modules}
        factors = {module: helpers.low_rank(shape, seed=len(name)) for module, shape in shapes.items()}
        return helpers.save_adapter(folder / name, factors)

    adapters = [
        adapter("attention", *(f"{ATTENTION}.{part}_proj" for part in "qkv")),
        adapter("head", "lm_head", f"{ATTENTION}.q_proj"),
        adapter("tower", "model.vision_model.encoder.layers.0.mlp.fc1", "model.connector.modality_projection.proj"),
        adapter("saved modules", f"{ATTENTION}.o_proj"),
        shutil.copytree(folder / "attention", folder / "template"),
    ]
    whole = {"base_model.model.model.text_model.embed_tokens.weight": model.get_input_embeddings().weight.data}
    helpers.edit_tensors(folder / "saved modules/adapter_model.safetensors", lambda own: own.update(whole))
    (folder / "template/chat_template.jinja").write_text("Be brief.\n" + processor.chat_template)
    return {path.name: {"adapter_path": path} for path in adapters} | {"none": {}}


@pytest.mark.parametrize(("engine", "host_bytes"), [("fast", 1 << 20), ("fast", 5000), ("plain", 1 << 20)])
def test_each_variant_gives_the_logits_of_a_load_of_its_own(base, runs, device, monkeypatch, engine, host_bytes):
    """With little host memory, the base's values go to a file."""
    monkeypatch.setattr(base_tensors, "MAX_HOST_BYTES", host_bytes)
    running = assert_each_is_a_load_of_its_own(base, runs, device, model_name="hf_vlm", engine=engine)
    assert running.engine.description.startswith(engine)


def test_a_tied_head_and_its_embeddings_are_edited_and_restored_apart(base, runs):
    running = Running(base, model_name="hf_vlm", **runs["head"])
    running.logits(running.variant(model_name="hf_vlm", **runs["saved modules"]))
    assert_same(running.logits(running.variant(model_name="hf_vlm")), Running(base, model_name="hf_vlm").logits())


def test_with_nowhere_to_keep_the_base_no_weight_changes(base, runs, tmp_path, monkeypatch):
    monkeypatch.setattr(base_tensors, "MAX_HOST_BYTES", 0)
    running = Running(base, model_name="hf_vlm")
    expected, adapted = running.logits(), running.variant(model_name="hf_vlm", **runs["head"])
    with monkeypatch.context() as patch, pytest.raises(RefusedError, match=r"gone.*check TMPDIR"):
        patch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
        adapted.apply()
    assert_same(running.logits(running.first), expected)


def test_a_plug_ins_own_weights_are_the_base(runs, tmp_path, monkeypatch):
    def load(path, *, device, dtype):
        model, processor = tiny_vlms.make_smolvlm()
        model.get_parameter(f"{ATTENTION}.q_proj.weight").data = torch.load(path / "queries.pt")
        return model.to(device, dtype), processor

    torch.save(torch.eye(32), tmp_path / "queries.pt")
    monkeypatch.setattr(loader, "import_plug_in", lambda spec: load)
    assert_each_is_a_load_of_its_own(tmp_path, runs, model_name="acme")


def test_a_load_that_kept_no_base_refuses_another_adapter(base, runs):
    spec, sources = helpers.trained_settings(base, model_name="hf_vlm", **runs["attention"])
    first = helpers.family_of(spec).load(spec, sources, Placement(CPU, torch.float32, changes_adapter=False))
    first.variant(*helpers.trained_settings(base, model_name="hf_vlm", video_fps=1, **runs["attention"])).apply()
    with pytest.raises(RefusedError, match="not those that the model was loaded with"):
        first.variant(*helpers.trained_settings(base, model_name="hf_vlm")).apply()
