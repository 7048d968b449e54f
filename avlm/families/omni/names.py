"""Nemotron Omni's tensor names on the hub and in NeMo AutoModel, against those of transformers' model."""

import re

_RADIO = "vision_model.radio_model.model."
_PATCHES, _EMBEDDINGS = f"{_RADIO}patch_generator.", "vision_model.embeddings."
# How a name begins, as it is stored and in the model. The first pair that fits applies, in either direction.
_PREFIXES = (
    ("language_model.backbone.", "language_model.model."),
    (f"{_PATCHES}video_embedder", f"{_EMBEDDINGS}video_patch_projection"),
    (f"{_PATCHES}embedder", f"{_EMBEDDINGS}patch_projection"),
    (f"{_PATCHES}pos_embed", f"{_EMBEDDINGS}position_embedding"),
    (f"{_PATCHES}cls_token.token", f"{_EMBEDDINGS}cls_register_token"),
    (f"{_RADIO}blocks.", "vision_model.encoder.layer."),
    ("vision_model.radio_model.summary_idxs", "vision_model.summary_idxs"),
    ("mlp1.0.", "multi_modal_projector.layer_norm."),
    ("mlp1.1.", "multi_modal_projector.linear_1."),
    ("mlp1.3.", "multi_modal_projector.linear_2."),
    ("vision_projector.norm.", "multi_modal_projector.layer_norm."),
    ("vision_projector.linear", "multi_modal_projector.linear_"),
    ("vision_projector.vision_final_layernorm.", "vision_final_layernorm."),
    ("sound_encoder.encoder.", "audio_tower."),
    ("sound_encoder.", "audio_tower."),
    ("sound_projection.norm.", "embed_audio.layer_norm."),
    ("sound_projection.linear", "embed_audio.linear_"),
)
IMAGE_EMBEDDER = f"{_PATCHES}embedder.weight"
VIDEO_EMBEDDER = f"{_PATCHES}video_embedder.weight"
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
    name = next((ours + stored_name.removeprefix(hub) for hub, ours in _PREFIXES if stored_name.startswith(hub)), None)
    name = name or stored_name.replace("vision_model.radio_model.", "vision_model.")
    if not name.startswith("vision_model."):
        return [name]
    if ".attn.qkv." in name:
        return [name.replace(".attn.qkv.", f".attention.{part}_proj.") for part in "qkv"]
    return [name.replace(".attn.proj.", ".attention.o_proj.")]


def hub_name(name: str) -> str:
    """The inverse of `model_names`."""
    if name.startswith("vision_model."):
        name = re.sub(r"\.attention\.[qkv]_proj\.", ".attn.qkv.", name).replace(".attention.o_proj.", ".attn.proj.")
    return next((hub + name.removeprefix(ours) for hub, ours in _PREFIXES if name.startswith(ours)), name)
