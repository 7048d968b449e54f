"""The tiny model's sizes, where Bridge has the real model's written into its code. Wider models keep Bridge's."""

import os

from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.megatron.runs import RECORD_TO

VISION = {
    "num_layers": 2,
    "hidden_size": 16,
    "ffn_hidden_size": 64,
    "num_attention_heads": 4,
    "num_query_groups": 4,
    "kv_channels": 4,
}
GRID = {"img_h": 64, "img_w": 64, "max_img_h": 128, "max_img_w": 128}
SOUND = {"subsampling_conv_channels": 4}
TINY_WIDTH = 32


def _if_tiny(width, sizes):
    return sizes if width <= TINY_WIDTH else {}


def _attending_as_on_a_cpu(encode):
    """A recorded run's reference is on the CPU, and a GPU's kernel differs on a last position that sees no key."""

    def encode_plainly(encoder, *arguments, **options):
        if RECORD_TO not in os.environ:
            return encode(encoder, *arguments, **options)
        with sdpa_kernel(SDPBackend.MATH):
            return encode(encoder, *arguments, **options)

    return encode_plainly


def install():
    from megatron.bridge.models.nemotron_omni import modeling_nemotron_omni as modeling
    from megatron.bridge.models.nemotron_omni import nemotron_omni_builder as builder
    from megatron.bridge.models.nemotron_omni import nemotron_omni_sound as sound

    bridges_config, tower, encoder = (
        builder._make_radio_vision_config,
        modeling.RADIOViTModel,
        sound.ParakeetEncoderConfig,
    )

    def vision_config(settings, language):
        config = bridges_config(settings, language)
        for name, size in _if_tiny(language.hidden_size, VISION).items():
            setattr(config, name, size)
        return config

    def vision_tower(config, *arguments, **options):
        return tower(config, *arguments, **options | _if_tiny(config.hidden_size, GRID))

    def sound_config(**options):
        return encoder(**options, **_if_tiny(options["hidden_size"], SOUND))

    builder._make_radio_vision_config, modeling.RADIOViTModel = vision_config, vision_tower
    sound.ParakeetEncoderConfig = sound_config
    sound.BridgeSoundEncoder.forward = _attending_as_on_a_cpu(sound.BridgeSoundEncoder.forward)
