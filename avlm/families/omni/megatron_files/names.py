"""Megatron's names for Nemotron Omni's tensors, against the hub's."""

import re

IN_ROUTED_EXPERTS = ".mlp.experts."
_WRAPPERS = re.compile(r"^(model\.|module\.)*(llava_model\.)?")
_LAYER = r"^language_model\.decoder\.layers\.(\d+)\."
_HUB_LAYER = r"language_model.backbone.layers.\1."
_BLOCK = r"^vision_model\.decoder\.layers\.(\d+)\."
_HUB_BLOCK = r"vision_model.radio_model.model.blocks.\1."
_HUB_PATCHES = "vision_model.radio_model.model.patch_generator."
# The first that matches applies.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (_LAYER + r"(.*\.layer_norm_weight|pre_mlp_layernorm\.weight)$", _HUB_LAYER + "norm.weight"),
        (_LAYER + r"mixer\.conv1d_", _HUB_LAYER + "mixer.conv1d."),
        (_LAYER + r"mixer\.", _HUB_LAYER + "mixer."),
        (_LAYER + r"self_attention\.linear_qkv\.", _HUB_LAYER + "mixer.qkv_proj."),  # three tensors on the hub
        (_LAYER + r"self_attention\.linear_proj\.", _HUB_LAYER + "mixer.o_proj."),
        (_LAYER + r"mlp\.router\.expert_bias$", _HUB_LAYER + "mixer.gate.e_score_correction_bias"),
        (_LAYER + r"mlp\.router\.", _HUB_LAYER + "mixer.gate."),
        (_LAYER + r"mlp\.(.*)linear_fc1\.", _HUB_LAYER + r"mixer.\2up_proj."),
        (_LAYER + r"mlp\.(.*)linear_fc2\.", _HUB_LAYER + r"mixer.\2down_proj."),
        (_LAYER + r"mlp\.(fc\d_latent_proj)\.", _HUB_LAYER + r"mixer.\2."),
        (r"^language_model\.embedding\.word_embeddings\.", "language_model.backbone.embeddings."),
        (r"^language_model\.decoder\.final_norm\.", "language_model.backbone.norm_f."),
        (r"^language_model\.output_layer\.", "language_model.lm_head."),
        (_BLOCK + r"self_attention\.linear_qkv\.layer_norm_", _HUB_BLOCK + "norm1."),
        (_BLOCK + r"self_attention\.linear_", _HUB_BLOCK + "attn."),
        (_BLOCK + r"mlp\.linear_fc1\.layer_norm_", _HUB_BLOCK + "norm2."),
        (_BLOCK + r"mlp\.linear_", _HUB_BLOCK + "mlp."),
        (r"^vision_model\.decoder\.final_layernorm\.", "vision_projector.vision_final_layernorm."),
        (r"^vision_model\.class_token$", _HUB_PATCHES + "cls_token.token"),
        (r"^vision_model\.position_embeddings$", _HUB_PATCHES + "pos_embed"),
        (r"^vision_model\.((video_)?embedder)\.", _HUB_PATCHES + r"\1."),
        (r"^vision_projection\.encoder\.linear_fc1\.layer_norm_", "mlp1.0."),
        (r"^vision_projection\.encoder\.linear_fc1\.", "mlp1.1."),
        (r"^vision_projection\.encoder\.linear_fc2\.", "mlp1.3."),
        (r"^sound_projection\.encoder\.linear_fc1\.layer_norm_", "sound_projection.norm."),
        (r"^sound_projection\.encoder\.linear_fc", "sound_projection.linear"),
        (r"^sound_model\.", "sound_encoder."),
    )
]


def without_wrappers(key: str) -> str:
    return _WRAPPERS.sub("", key)


def hub_name(key: str) -> str:
    """An unknown key stays as it is, and is refused when it finds no place in the model."""
    for pattern, replacement in _RENAMES:
        if match := pattern.match(key):
            return match.expand(replacement) + key[match.end() :]
    return key
