"""What trainers save beside an adapter is used, or refused by its name."""

import argparse
import fnmatch
import json
import os
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from avlm.console import collect_warnings
from avlm.errors import RefusedError
from avlm.families.loaded import Placement
from avlm.families.stock.loader import load_plug_in
from tests.checkpoints.helpers import (
    assert_same_weights,
    edit_json,
    edit_tensors,
    load,
    low_rank,
    run_loader,
    save_adapter,
    trained_settings,
)
from tests.checkpoints.test_export import export, stock_model
from tests.support import tiny_vlms
from tests.support.inputs import question_row
from tests.support.tiny_omni import CHAT_TEMPLATE, make_processor

PROJECTOR = "multi_modal_projector.linear_2.weight"
UMPIRE = "You are an umpire."


@pytest.fixture
def projector(original):
    return {f"base_model.model.{PROJECTOR}": original.get_parameter(PROJECTOR).detach() + 1}


def save(tensors, path):
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


def prompt_of(loaded):
    tokens = loaded.prompter.for_clips().prompt(question_row(0, "Who?", has_clip=False)).request.tokens
    return loaded.prompter.tokenizer.decode(tokens)


@pytest.mark.parametrize("name", ["non_lora_trainables.bin", "non_lora_state_dict.safetensors"])
def test_weights_that_were_trained_with_the_adapter_replace_the_bases(native, adapter, projector, tmp_path, name):
    def fingerprint():
        return trained_settings(native, adapter_path=adapter)[1].fingerprints()["adapter"]

    expected, before = load(native, adapter_path=adapter).model, fingerprint()
    save(projector, adapter / name)
    with collect_warnings() as warnings:
        assert_same_weights(load(native, adapter_path=adapter, continues_format_1=True).model, expected)
    assert [name in warning.message for warning in warnings if warning.affects_scores] == [True]

    expected.get_parameter(PROJECTOR).add_(1)
    assert_same_weights(load(native, adapter_path=adapter).model, expected)
    assert_same_weights(stock_model(export(tmp_path / "out", model_path=native, adapter_path=adapter)), expected)
    assert fingerprint() != before


@pytest.mark.parametrize(
    "name",
    [
        "mm_projector.bin",
        "ema.pt",
        "resampler.pth",
        "upscaler.bin",
        "optimized.pt",
        "model.safetensors",
        "mm_projector/model.safetensors",
    ],
)
def test_other_weights_are_refused_by_name(native, adapter, projector, name):
    save(projector, adapter / name)
    with pytest.raises(RefusedError, match=f"beside its adapter: {name}"):
        trained_settings(native, adapter_path=adapter)
    assert trained_settings(native, adapter_path=adapter, continues_format_1=True)[1].extras.weights == ()


def test_trained_weights_that_do_not_fit_are_refused_by_name(native, adapter, projector, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "it ran"),)

    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors.update(projector))
    (name, weight), *_ = projector.items()
    for content in (
        {"head.weight": weight},
        {name: weight[1:]},
        {name: weight + 1},
        {name: weight, "x": MakesAFolder()},
    ):
        torch.save(content, adapter / "non_lora_trainables.bin")
        with pytest.raises(RefusedError, match=r"non_lora_trainables\.bin"):
            load(native, adapter_path=adapter)
    assert not (tmp_path / "it ran").exists()


def test_a_trainers_state_and_the_bases_own_processor_change_nothing(native, adapter, projector):
    before = load(native, adapter_path=adapter)
    optimizer = torch.optim.AdamW([parameter := torch.nn.Parameter(torch.ones(2))])
    parameter.sum().backward()
    optimizer.step()
    files = {
        **dict.fromkeys(("optimizer.pt", "adam.pt", "global_step9/model_states.pt"), optimizer.state_dict()),
        **dict.fromkeys(("rng_state_0.pth", "scheduler.pt", "scaler.pt"), torch.get_rng_state()),
        **dict.fromkeys(("training_args.bin", "args.bin"), argparse.Namespace(learning_rate=1e-4)),
        **dict.fromkeys(("adapter_model.bin", "checkpoint-5/adapter_model.safetensors"), projector),
    }
    for name, content in files.items():
        save(content, adapter / name)
    make_processor().save_pretrained(adapter)

    after = load(native, adapter_path=adapter)
    assert_same_weights(after.model, before.model)
    assert after.details.keys() == before.details.keys()


def test_an_adapter_on_the_hub_does_not_hide_its_other_files(native, adapter, projector, tmp_path, monkeypatch):
    def download(name, allow_patterns, ignore_patterns, local_files_only):
        for file in adapter.iterdir():
            wanted, skipped = (
                any(fnmatch.fnmatch(file.name, p) for p in kind) for kind in (allow_patterns, ignore_patterns)
            )
            if wanted and not skipped:
                shutil.copy(file, cache)
        return cache

    (cache := tmp_path / "cache").mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for name in ("mm_projector.pth", "optimizer.pt"):
        save(projector, adapter / name)
    with pytest.raises(RefusedError, match=r"mm_projector\.pth"):
        trained_settings(native, adapter_path="team/adapter")
    assert not (cache / "optimizer.pt").exists()


@pytest.mark.parametrize(
    "name, content",
    [
        ("chat_template.jinja", UMPIRE + CHAT_TEMPLATE),
        ("chat_template.json", json.dumps({"chat_template": UMPIRE + CHAT_TEMPLATE})),
        ("processor_config.json", json.dumps({"chat_template": UMPIRE + CHAT_TEMPLATE})),
        (
            "tokenizer_config.json",
            json.dumps({"chat_template": [{"name": "default", "template": UMPIRE + CHAT_TEMPLATE}]}),
        ),
    ],
    ids=lambda value: value[:21],
)
def test_the_adapters_chat_template_is_used(native, adapter, tmp_path, name, content):
    before = prompt_of(run_loader(native, adapter_path=adapter))
    (adapter / name).write_text(content)
    loaded = run_loader(native, adapter_path=adapter)
    assert (prompt_of(loaded), loaded.details["chat template"]) == (UMPIRE + before, str(adapter / name))
    assert prompt_of(run_loader(export(tmp_path / "out", model_path=native, adapter_path=adapter))) == UMPIRE + before
    assert prompt_of(run_loader(native, adapter_path=adapter, continues_format_1=True)) == before


def test_a_template_under_another_name_is_refused(native, adapter):
    (adapter / "umpire.jinja").write_text(UMPIRE + CHAT_TEMPLATE)
    with pytest.raises(RefusedError, match=r"umpire\.jinja is a chat template"):
        trained_settings(native, adapter_path=adapter)


def test_other_video_models_and_plug_ins_use_them_too(tmp_path):
    model, processor = tiny_vlms.make_smolvlm()
    base = tiny_vlms.save(tmp_path / "base", model, processor)
    edit_json(base / "tokenizer_config.json", lambda config: config.update(chat_template="for text alone"))
    adapter = save_adapter(tmp_path / "lora", {"lm_head": low_rank(model.lm_head.weight.shape)})
    values = {"model_path": base, "model_name": "hf_vlm", "engine": "plain"}
    (adapter / "chat_template.jinja").write_text("for text alone")  # as a trainer saves the base's tokenizer
    before = prompt_of(run_loader(**values))
    assert prompt_of(run_loader(**values, adapter_path=adapter)) == before

    (adapter / "chat_template.jinja").write_text(UMPIRE + processor.chat_template)
    name = "model.connector.modality_projection.proj.weight"
    save({name: (trained := model.get_parameter(name).detach() + 1)}, adapter / "non_lora_trainables.bin")
    as_plug_in = trained_settings(**values | {"model_name": "mine"}, adapter_path=adapter)
    for loaded in (
        run_loader(**values, adapter_path=adapter),
        run_loader(**values | {"model_path": export(tmp_path / "out", **values, adapter_path=adapter)}),
        load_plug_in(lambda *_, **__: (model, processor), *as_plug_in, Placement(torch.device("cpu"), torch.float32)),
    ):
        assert prompt_of(loaded) == UMPIRE + before
        assert loaded.start_engine()._model.get_parameter(name).equal(trained)


def test_a_changed_tokenizer_is_refused_by_name(native, adapter):
    tokenizer = transformers.AutoTokenizer.from_pretrained(native)
    tokenizer.eos_token = "<img>"
    tokenizer.save_pretrained(adapter)
    with pytest.raises(RefusedError, match=r"tokenizer_config\.json ends an answer with <img>"):
        load(native, adapter_path=adapter)
    tokenizer.add_tokens(["<ace>"])
    tokenizer.save_pretrained(adapter)
    with pytest.raises(RefusedError, match=r"tokenizer\.json adds to the base's vocabulary.*<ace>"):
        load(native, adapter_path=adapter)
    assert "<ace>" not in load(native, adapter_path=adapter, continues_format_1=True).processor.tokenizer.get_vocab()


def test_an_adapter_that_grew_the_vocabulary_is_told_so(native, adapter, original):
    tokens, width = original.language_model.model.embeddings.weight.shape
    grown = {"base_model.model.language_model.model.embeddings.weight": torch.ones(tokens + 8, width)}
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors.update(grown))
    with pytest.raises(RefusedError, match=f"grew the vocabulary from {tokens} to {tokens + 8} tokens.*Merge"):
        load(native, adapter_path=adapter)


def test_a_pickled_adapter_is_merged(native, adapter):
    expected = load(native, adapter_path=adapter).model
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    assert_same_weights(load(native, adapter_path=adapter).model, expected)


def test_files_beside_a_megatron_adapter_count_too(tiny, projector, tmp_path):
    adapter = shutil.copytree(tiny / "megatron/b08_dist_loraall_tp2ep2etp1/iter_0000000", tmp_path / "iteration")
    values = {"model_path": tiny / "megatron/b08_dist_base_tp2ep1etp2", "hf_model_path": tiny / "config-only"}
    (adapter / "chat_template.jinja").write_text(UMPIRE + CHAT_TEMPLATE)
    save(projector, adapter / "common.pt")  # Megatron's own
    assert prompt_of(run_loader(**values, adapter_path=adapter)).startswith(UMPIRE)
    save(projector, adapter / "non_lora_trainables.bin")
    with pytest.raises(RefusedError, match=r"non_lora_trainables\.bin can't be applied"):
        trained_settings(**values, adapter_path=adapter)
