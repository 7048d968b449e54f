"""Nemotron Omni's config and processor from the published or the native layout, with no remote code."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoTokenizer, GenerationConfig
from transformers.models import nemotron_h_omni as omni
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from avlm.checkpoints.locate import read_json
from avlm.checkpoints.quantisation_config import QUANTISATION, require_known_method
from avlm.checkpoints.recipe import checkpoint_recipe
from avlm.checkpoints.vocabulary import as_token_ids
from avlm.errors import RefusedError
from avlm.families.adapter_settings import generation_config_for
from avlm.families.omni.names import FRAMES_AS_IMAGES
from avlm.families.sources import ModelSources

DEFAULT_PATCHES = 1024
DEFAULT_TEMPORAL_SIZE = 2
_PATCHES = "video_target_num_patches"
_VIDEO_KEYS = ("norm_mean", "norm_std", "patch_size", "downsample_ratio", "video_maintain_aspect_ratio")
_IMAGE_SIZES = ("min_num_patches", "max_num_patches", "max_model_len")
_FOR_IMAGES = {"norm_mean": "image_mean", "norm_std": "image_std"}  # which serve where video has none
_AUDIO_KEYS = ("feature_size", "sampling_rate", "hop_length", "n_fft", "win_length", "preemphasis")


class VideoSettings(NamedTuple):
    """What the checkpoint or adapter was trained with."""

    patches: int
    patches_source: str
    temporal_size: int

    @property
    def details(self) -> dict[str, str]:
        return {
            "patches a frame": f"{self.patches} (from {self.patches_source})",
            "temporal size": str(self.temporal_size),
        }


def read_video_settings(sources: ModelSources) -> VideoSettings:
    config = read_json(sources.config_folder / "config.json")
    temporal_size = (
        (1 if config.get(FRAMES_AS_IMAGES) else None)
        or config.get("video_temporal_patch_size")
        or _processor_temporal_size(sources.processor_folder)
        or (config.get("vision_config") or {}).get("video_temporal_patch_size")
        or DEFAULT_TEMPORAL_SIZE
    )
    adapter = sources.adapter or sources.shown_like
    if adapter and (trained := _processor_temporal_size(adapter)) not in (None, temporal_size):
        raise RefusedError(
            f"the adapter in {adapter} was trained with temporal size {trained}, but the model has "
            f"{temporal_size}; give the base model that it was trained on as model_path"
        )
    found = _patches_in(adapter) or _patches_in_recipe(sources) or _patches_in(sources.processor_folder)
    return VideoSettings(*(found or (DEFAULT_PATCHES, "default")), temporal_size)


def _patches_in(folder: Path | None) -> tuple[int, str] | None:
    sections = _processor_sections(folder) if folder else []
    return next(((section[_PATCHES], str(path)) for path, section in sections if section.get(_PATCHES)), None)


def _patches_in_recipe(sources: ModelSources) -> tuple[int, str] | None:
    """torch_save keeps no processor, so only the recipe tells."""
    recipe = checkpoint_recipe(sources.checkpoint) if sources.checkpoint.torch_save else None
    if recipe is None or not (recorded := sorted(set(map(str, recipe.find(_PATCHES))))):
        return None
    if len(recorded) > 1 or not recorded[0].isdecimal() or not int(recorded[0]):
        raise RefusedError(f"{recipe.path} should have one positive number for {_PATCHES}, not {', '.join(recorded)}")
    return int(recorded[0]), str(recipe.path)


def _processor_sections(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Where video settings may stand, with the place that training writes to first."""
    nested = folder / "processor_config.json"
    sections = [(nested, read_json(nested).get(name) or {}) for name in ("image_processor", "video_processor")]
    flat = [folder / "video_preprocessor_config.json", folder / "preprocessor_config.json"]
    return sections + [(path, read_json(path)) for path in flat]


def _processor_temporal_size(folder: Path) -> int | None:
    config = read_json(folder / "processor_config.json")
    key = "video_temporal_patch_dim"
    return config.get(key) or (config.get("image_processor") or {}).get(key)


def build_config(folder: Path) -> Any:
    """Always with temporal size 2: transformers refuses 1, so the loader adapts the model to the real size."""
    path = folder / "config.json"
    kind = read_json(path).get("model_type")
    values, _ = transformers.PreTrainedConfig.get_config_dict(str(folder))
    language = values.get("text_config") or values.get("llm_config") or {}
    if language.get("model_type") != "nemotron_h" or not values.get("vision_config"):
        raise RefusedError(f"{path} describes a {kind} model, not Nemotron Omni; try model_name: hf_vlm")
    require_known_method(folder)
    left_out = ("model_type", "auto_map", "architectures", QUANTISATION)  # the tensors tell what is quantised

    def without_remote_code(section: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section.items() if key not in left_out}

    values = without_remote_code(values)
    for name in ("text_config", "llm_config", "vision_config", "audio_config", "sound_config"):
        if values.get(name):
            values[name] = without_remote_code(values[name])
    values["video_temporal_patch_size"] = values["vision_config"]["video_temporal_patch_size"] = DEFAULT_TEMPORAL_SIZE
    values["video_pruning_rate"] = 0.0  # each run sets its own. The published config would drop 70% of the tokens
    try:
        return omni.NemotronH_Omni_Reasoning_V3_Config(**values)
    except Exception as error:  # the config's validators raise several kinds
        raise RefusedError(f"{path} is not a valid Nemotron Omni config: {error}") from None


def audio_towers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, transformers.ParakeetEncoder)]


def scale_audio_input(model: torch.nn.Module, is_on: bool) -> None:
    """For models whose code ignores the config's `scale_input`."""
    for tower in audio_towers(model):
        tower.input_scale = math.sqrt(tower.config.hidden_size) if is_on else 1.0


def set_dtype(config: Any, dtype: torch.dtype) -> None:
    for section in filter(None, [config, config.text_config, config.vision_config, config.audio_config]):
        section.dtype = dtype


def _processor_options(sources: ModelSources, config: Any) -> dict[str, Any]:
    """The defaults, under the base's settings, under the adapter's."""
    parts = [
        (omni.NemotronH_Omni_Reasoning_V3VideoProcessor, _VIDEO_KEYS),
        (transformers.ParakeetFeatureExtractor(), _AUDIO_KEYS),
    ]
    options = {key: getattr(part, key) for part, keys in parts for key in keys}
    options |= {
        "norm_mean": OPENAI_CLIP_MEAN,
        "norm_std": OPENAI_CLIP_STD,
        "feature_size": config.audio_config.num_mel_bins if config.audio_config else 128,
    }
    options |= {key: value for key, (value, _) in _stored_options(sources.processor_folder).items()}
    trained = _stored_options(folder) if (folder := sources.trained_processor_folder) else {}
    for key, (value, path) in trained.items():
        if key in _VIDEO_KEYS + _AUDIO_KEYS and value != options[key] and sources.extras.accepts(key, path):
            options[key] = value
    return options


def _stored_options(folder: Path) -> dict[str, tuple[Any, Path]]:
    """Each with its file."""
    sections = reversed(_processor_sections(folder))
    stored = {key: (value, path) for path, section in sections for key, value in section.items()}
    options = {key: stored[name] for key, name in _FOR_IMAGES.items() if name in stored}
    options |= {key: stored[key] for key in _VIDEO_KEYS if key in stored and stored[key][0] is not None}
    audio = read_json(path := folder / "processor_config.json").get("feature_extractor") or {}
    return options | {key: (audio[key], path) for key in _AUDIO_KEYS if key in audio}


def _image_options(sources: ModelSources, of_video: dict[str, Any]) -> dict[str, Any]:
    """As `_processor_options`. What images have no value for, they share with video."""
    options = {key: getattr(omni.NemotronH_Omni_Reasoning_V3ImageProcessor, key) for key in _IMAGE_SIZES}
    options |= {_FOR_IMAGES.get(key, key): of_video[key] for key in ("patch_size", "downsample_ratio", *_FOR_IMAGES)}
    options |= {key: value for key, (value, _) in _stored_image_options(sources.processor_folder).items()}
    trained = _stored_image_options(folder) if (folder := sources.trained_processor_folder) else {}
    for key, (value, path) in trained.items():
        # No run of format 1 shows an image, so it needs no warning.
        if value != options[key] and not sources.extras.are_left_out and sources.extras.accepts(key, path):
            options[key] = value
    return options


def _stored_image_options(folder: Path) -> dict[str, tuple[Any, Path]]:
    nested, flat = folder / "processor_config.json", folder / "preprocessor_config.json"
    sections = [(flat, read_json(flat)), (nested, read_json(nested).get("image_processor") or {})]
    return {
        _FOR_IMAGES.get(key, key): (section[key], path)
        for path, section in sections
        for key in (*_IMAGE_SIZES, *_FOR_IMAGES, *_FOR_IMAGES.values())
        if section.get(key) is not None
    }


def load_tokenizer(sources: ModelSources, config: Any) -> Any:
    try:
        return AutoTokenizer.from_pretrained(sources.tokenizer_folder, config=config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise RefusedError(f"can't load the tokenizer in {sources.tokenizer_folder}: {error}") from None


def build_processor(sources: ModelSources, config: Any, video: VideoSettings, tokenizer: Any) -> Any:
    options = _processor_options(sources, config)
    video_options = {key: options[key] for key in _VIDEO_KEYS}
    extractor = transformers.ParakeetFeatureExtractor(**{key: options[key] for key in _AUDIO_KEYS})
    processor = omni.NemotronH_Omni_Reasoning_V3Processor(
        image_processor=omni.NemotronH_Omni_Reasoning_V3ImageProcessor(**_image_options(sources, video_options)),
        video_processor=omni.NemotronH_Omni_Reasoning_V3VideoProcessor(
            video_target_num_patches=video.patches, temporal_patch_size=video.temporal_size, **video_options
        ),
        tokenizer=tokenizer,
        feature_extractor=extractor,
        chat_template=sources.chat_template() or tokenizer.chat_template,
        audio_sampling_rate=extractor.sampling_rate,
        audio_hop_length=extractor.hop_length,
        audio_subsampling_factor=config.audio_config.subsampling_factor if config.audio_config else 8,
        video_temporal_patch_dim=video.temporal_size,
    )
    for key in ("image_token_id", "audio_token_id")[: 2 if config.audio_config else 1]:
        if getattr(config, key) != getattr(processor, key):
            raise RefusedError(
                f"{key} is {getattr(config, key)} in the model's config but {getattr(processor, key)} for the "
                f"tokenizer in {sources.tokenizer_folder}: they belong to different models"
            )
    sources.fit_to_adapter(processor)
    return processor


def build_generation_config(sources: ModelSources, config: Any, tokenizer: Any) -> Any:
    folder, text = sources.folder_with("generation_config.json"), config.text_config
    if (folder / "generation_config.json").exists():
        return generation_config_for(GenerationConfig.from_pretrained(folder), sources)
    # The model's config may name only the end of a document, where the tokenizer names the end of a turn.
    stop_ids = sorted({*as_token_ids(text.eos_token_id), *as_token_ids(tokenizer.eos_token_id)})
    return generation_config_for(GenerationConfig(eos_token_id=stop_ids, pad_token_id=text.pad_token_id), sources)
