"""Nemotron Omni's tensor names on the hub and in NeMo AutoModel, against those of transformers' model."""

import re

_RADIO = r"^vision_model\.radio_model\."
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^language_model\.backbone\.", "language_model.model."),
        (_RADIO + r"model\.patch_generator\.video_embedder", "vision_model.embeddings.video_patch_projection"),
        (_RADIO + r"model\.patch_generator\.embedder", "vision_model.embeddings.patch_projection"),
        (_RADIO + r"model\.patch_generator\.pos_embed", "vision_model.embeddings.position_embedding"),
        (_RADIO + r"model\.patch_generator\.cls_token\.token", "vision_model.embeddings.cls_register_token"),
        (_RADIO + r"model\.blocks\.", "vision_model.encoder.layer."),
        (_RADIO, "vision_model."),
        (r"^(vision_model\..*)\.attn\.proj\.", r"\1.attention.o_proj."),
        (r"^(mlp1\.0|vision_projector\.norm)\.", "multi_modal_projector.layer_norm."),
        (r"^(mlp1\.1|vision_projector\.linear1)\.", "multi_modal_projector.linear_1."),
        (r"^(mlp1\.3|vision_projector\.linear2)\.", "multi_modal_projector.linear_2."),
        (r"^vision_projector\.vision_final_layernorm\.", "vision_final_layernorm."),
        (r"^sound_encoder\.(encoder\.)?", "audio_tower."),
        (r"^sound_projection\.norm\.", "embed_audio.layer_norm."),
        (r"^sound_projection\.linear(\d)\.", r"embed_audio.linear_\1."),
    )
]
_HUB_RADIO = "vision_model.radio_model.model."
_HUB_NAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^language_model\.model\.", "language_model.backbone."),
        (r"^vision_model\.embeddings\.video_patch_projection", _HUB_RADIO + "patch_generator.video_embedder"),
        (r"^vision_model\.embeddings\.patch_projection", _HUB_RADIO + "patch_generator.embedder"),
        (r"^vision_model\.embeddings\.position_embedding", _HUB_RADIO + "patch_generator.pos_embed"),
        (r"^vision_model\.embeddings\.cls_register_token", _HUB_RADIO + "patch_generator.cls_token.token"),
        (r"^vision_model\.encoder\.layer\.", _HUB_RADIO + "blocks."),
        (r"^vision_model\.summary_idxs", "vision_model.radio_model.summary_idxs"),
        (r"^(vision_model\..*)\.attention\.[qkv]_proj\.", r"\1.attn.qkv."),
        (r"^(vision_model\..*)\.attention\.o_proj\.", r"\1.attn.proj."),
        (r"^multi_modal_projector\.layer_norm\.", "mlp1.0."),
        (r"^multi_modal_projector\.linear_1\.", "mlp1.1."),
        (r"^multi_modal_projector\.linear_2\.", "mlp1.3."),
        (r"^vision_final_layernorm\.", "vision_projector.vision_final_layernorm."),
        (r"^audio_tower\.", "sound_encoder.encoder."),
        (r"^embed_audio\.layer_norm\.", "sound_projection.norm."),
        (r"^embed_audio\.linear_", "sound_projection.linear"),
    )
]
IMAGE_EMBEDDER = _HUB_RADIO + "patch_generator.embedder.weight"
VIDEO_EMBEDDER = _HUB_RADIO + "patch_generator.video_embedder.weight"
# A config key of our exports at temporal size 1, which transformers' own keys can't express.
FRAMES_AS_IMAGES = "video_frames_as_images"

# The processor does these tensors' work, or they serve training alone.
UNUSED = re.compile(
    r"^vision_model\.(radio_model\.)?input_conditioner\.|\.feature_extractor\.|^(language_model\.)?mtp\."
)
# The published checkpoint lacks these. The config fixes their values.
OPTIONAL = re.compile(r"\.layer_scale\d\.lambda1$|\.summary_idxs$|\.num_batches_tracked$")


def model_names(stored_name: str) -> list[str]:
    """Several names mean that the stored tensor's rows are divided equally between them."""
    name = stored_name
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    if name.startswith("vision_model.") and ".attn.qkv." in name:
        return [name.replace(".attn.qkv.", f".attention.{part}_proj.") for part in "qkv"]
    return [name]


def hub_name(model_name: str) -> str:
    """The inverse of `model_names`."""
    name = model_name
    for pattern, replacement in _HUB_NAMES:
        name = pattern.sub(replacement, name)
    return name
