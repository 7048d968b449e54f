"""The towers as the packed engine runs them, against the stock modules."""

from unittest import mock

import pytest
import torch
from transformers.models import nemotron_h_omni as omni

from avlm.engine.devices import inference
from avlm.engine.kernels import kernels_for
from avlm.engine.side_stream import SideStream
from avlm.families.omni import hearing
from avlm.families.omni.setup import scale_audio_input
from avlm.families.omni.vision import patch_features
from tests.support import tiny_omni


@pytest.mark.parametrize("changes", [{}, {"use_swiglu_ffn": True}, {"hidden_act": "relu"}], ids=str)
def test_vision_with_trained_layer_scales(device, changes):
    config = tiny_omni.make_config()
    config.vision_config.update(changes)
    tower = tiny_omni.randomise(omni.NemotronH_Omni_Reasoning_V3(config)).vision_model.to(device).eval()
    random = torch.Generator().manual_seed(0)
    for name, scale in tower.named_parameters():
        if name.endswith("lambda1"):
            scale.data.copy_(torch.randn(scale.shape, generator=random))
    tubelets = torch.randn(3, 6, 32, 64, generator=random).to(device)
    with inference():
        ours, stock = patch_features(tower, kernels_for(device), tubelets), tower(tubelets).features
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)


def test_sound_of_any_length_follows_changes_of_the_tower(device, monkeypatch):
    """On a GPU, some lengths share a graph and some get none. At 41 and 49 frames, the last token is masked."""
    monkeypatch.setattr(hearing, "MAX_GRAPHS", 2)
    model, random = tiny_omni.make_model().to(device), torch.Generator().manual_seed(0)
    ears, side, lengths = hearing.Hearing(model), SideStream(device), (41, 41, 44, 48, 49, 42, 70, 49)
    changes = [lambda: None, lambda: scale_audio_input(model, True), model.embed_audio.linear_2.weight.data.neg_]
    for change in changes:
        change()
        ears.read_weights()
        side.catch_up()
        mels = [torch.randn(1, n, model.config.audio_config.num_mel_bins, generator=random) for n in lengths]
        masks = [torch.arange(n)[None] < n - 1 for n in lengths]
        sounds = [(mel * mask[..., None], mask) for mel, mask in zip(mels, masks, strict=True)]
        with inference():
            started = [side.start(ears.embed, *sound) for sound in sounds]
            for pending, (mel, mask) in zip(started, sounds, strict=True):
                stock = model.audio_tower(input_features=mel.to(device), attention_mask=mask.to(device))
                torch.testing.assert_close(
                    pending(), model.embed_audio(stock.last_hidden_state[0]), rtol=1e-4, atol=1e-4
                )
    assert len(ears._captured) == (2 if device.type == "cuda" else 0)


def test_a_capture_that_runs_out_of_memory_costs_the_graphs_and_not_the_clip(monkeypatch):
    model, graph = tiny_omni.make_model(), mock.Mock()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    ears = hearing.Hearing(model)
    sound = torch.randn(1, 48, model.config.audio_config.num_mel_bins), torch.ones(1, 48, dtype=torch.bool)

    def fail_while_capturing(*_):
        if graph.capture_begin.call_count > graph.capture_end.call_count:
            raise torch.OutOfMemoryError("full")

    model.audio_tower.register_forward_pre_hook(fail_while_capturing)
    with inference():
        expected = ears.embed(*sound)
        ears._is_warm, ears._captured = True, {99: mock.Mock()}
        assert ears.embed(*sound).equal(expected)
    assert graph.reset.called and not ears._captured
