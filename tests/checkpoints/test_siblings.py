"""The features of Nemotron Omni's siblings, loaded and run on the fast engine, against stock transformers."""

import pytest
import torch

from tests.checkpoints.helpers import (
    assert_same_weights,
    edit_json,
    edit_tensors,
    export_spec,
    fast_answers,
    load,
    logit_gap,
    run_loader,
)
from tests.support import tiny_omni
from tests.support.inputs import make_spec, noise_clip

SILENT_CLIP = noise_clip(1, frames=3, seconds_of_sound=0)
LATENT, MTP = {"moe_latent_size": 12}, {"num_nextn_predict_layers": 1}


def save_sibling(folder, has_audio, schema, **text_changes):
    config = tiny_omni.make_config(**text_changes)
    if not has_audio:
        config.audio_config = config.audio_token_id = None
    model = tiny_omni.randomise(tiny_omni.omni.NemotronH_Omni_Reasoning_V3(config).eval())
    with torch.no_grad():  # a stock pass can't read back a media placeholder
        model.language_model.lm_head.weight[2 : len(tiny_omni.SPECIAL_TOKENS)] = 0
    tiny_omni.save_native(folder, model)
    edit_json(folder / "config.json", lambda values: values.update({schema: values.pop("text_config")}))
    if not has_audio:
        edit_json(folder / "processor_config.json", lambda values: values.pop("feature_extractor"))
    if "num_nextn_predict_layers" in text_changes:
        unused = {f"{prefix}mtp.layers.0.eh_proj.weight": torch.ones(2) for prefix in ("", "language_model.")}
        edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(unused))
    return model


@pytest.mark.parametrize(
    "has_audio, schema, changes",
    [(True, "llm_config", {}), (False, "text_config", {}), (True, "text_config", LATENT), (True, "text_config", MTP)],
    ids=["llm_config", "no audio", "latent experts", "MTP and final vision norm"],
)
def test_each_feature_gives_stock_logits(processor, tmp_path, has_audio, schema, changes):
    stock = save_sibling(tmp_path, has_audio, schema, **changes)
    loaded = load(tmp_path)

    assert_same_weights(loaded.model, stock)
    assert logit_gap(fast_answers(loaded, SILENT_CLIP), stock, processor, SILENT_CLIP) < 1e-4
    assert (run_loader(tmp_path).prompter.sampling_rate is not None) == has_audio


def test_all_features_together_survive_an_export(processor, tmp_path):
    stock = save_sibling(tmp_path / "in", False, "llm_config", **LATENT, **MTP)
    export_spec(make_spec(model_path=tmp_path / "in"), tmp_path / "out")

    assert stock.vision_final_layernorm is not None
    assert_same_weights(type(stock).from_pretrained(tmp_path / "out"), stock)
    assert logit_gap(fast_answers(load(tmp_path / "out"), SILENT_CLIP), stock, processor, SILENT_CLIP) < 1e-4
