"""The tiny model's sizes, where Bridge has the real model's written into its code."""

from functools import partial

VISION = {
    "num_layers": 2,
    "hidden_size": 16,
    "ffn_hidden_size": 64,
    "num_attention_heads": 4,
    "num_query_groups": 4,
    "kv_channels": 4,
}


def install():
    from megatron.bridge.models.nemotron_omni import modeling_nemotron_omni as modeling
    from megatron.bridge.models.nemotron_omni import nemotron_omni_builder as builder
    from megatron.bridge.models.nemotron_omni import nemotron_omni_sound as sound

    full_size_config, tower = builder._make_radio_vision_config, modeling.RADIOViTModel

    def vision_config(*arguments):
        config = full_size_config(*arguments)
        for name, size in VISION.items():
            setattr(config, name, size)
        return config

    builder._make_radio_vision_config = vision_config
    grid = {"img_h": 64, "img_w": 64, "max_img_h": 128, "max_img_w": 128}
    modeling.RADIOViTModel = lambda *arguments, **options: tower(*arguments, **options | grid)
    sound.ParakeetEncoderConfig = partial(sound.ParakeetEncoderConfig, subsampling_conv_channels=4)
