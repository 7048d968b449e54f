"""Whether the audio tower scales its input, as NeMo AutoModel's does and the published one doesn't. Needs no torch.

AutoModel builds Parakeet without passing `scale_input`, whose default multiplies the first layer's input by the root
of its width. It neither reads that key from a config nor writes it, so only who wrote the files tells.
"""

from pathlib import Path
from typing import Any, NamedTuple

from avlm.checkpoints import automodel
from avlm.checkpoints.locate import read_json
from avlm.checkpoints.megatron.index import RUN_CONFIG
from avlm.checkpoints.recipe import adapter_recipe, checkpoint_recipe
from avlm.config.settings import OMNI_LOADERS, Settings, spell_value
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.inference.common.models.sources import ModelSources

KEY = "audio_scale_input"


class AudioScale(NamedTuple):
    """The value of Parakeet's `scale_input`, and what decided it."""

    is_on: bool
    source: str


def choose_audio_scale(settings: Settings, sources: ModelSources) -> AudioScale:
    if settings.audio_scale_input is not None:
        return AudioScale(settings.audio_scale_input, settings.source(KEY))
    if settings.continues_format_1 or not _audio_config(settings, sources):
        return _configured(settings, sources)
    trained = _trained(settings, sources)
    if trained and trained.is_on and settings.preprocessing == "legacy":
        return AudioScale(False, "preprocessing: legacy")
    return trained or _configured(settings, sources)


def with_trained_audio_scale(settings: Settings, sources: ModelSources) -> Settings:
    """Sets the key where training decides it. Otherwise it stays None, and the config decides."""
    if not _audio_config(settings, sources):
        if settings.audio_scale_input is not None:
            raise RefusedError(f"{settings.cite(KEY)} is for Nemotron Omni's audio tower, which this model lacks")
        return settings
    chosen = choose_audio_scale(settings, sources)
    if settings.include_audio:
        _warn_of_another_tower(settings, sources, chosen)
    if settings.audio_scale_input is None and chosen != _configured(settings, sources):
        return settings.with_value(KEY, chosen.is_on, chosen.source)
    return settings


def audio_details(settings: Settings, sources: ModelSources) -> dict[str, str]:
    if not _audio_config(settings, sources):
        return {}
    scale = choose_audio_scale(settings, sources)
    text = f"scale_input {spell_value(scale.is_on)} (from {scale.source})"
    if scale.is_on:
        text += ", as NeMo AutoModel trains it. A server such as vLLM runs it with false, and so hears sound otherwise"
    return {"audio tower": text}


def _warn_of_another_tower(settings: Settings, sources: ModelSources, chosen: AudioScale) -> None:
    try:
        trained = _trained(settings, sources)
    except RefusedError as error:
        warn(f"the audio tower can't be compared with training's: {error}", affects_scores=True)
        return
    runs = f"the audio tower runs with scale_input {spell_value(chosen.is_on)} (from {chosen.source})"
    if trained and trained.is_on != chosen.is_on:
        warn(
            f"{runs}, but was trained with {spell_value(trained.is_on)}, as {trained.source} shows", affects_scores=True
        )
    elif sources.adapter and not chosen.is_on and automodel.mark_on_checkpoint(sources.checkpoint):
        warn(
            f"{runs}, as the adapter's trainer builds it, but NeMo AutoModel wrote its base. "
            f"Set {KEY}: true if the adapter was trained with AutoModel's tower too",
            affects_scores=True,
        )


def _trained(settings: Settings, sources: ModelSources) -> AudioScale | None:
    """As the last training had it. None if that built the tower from the config, as transformers does."""
    checkpoint = sources.checkpoint
    iteration = sources.megatron_adapter if sources.adapter else checkpoint.megatron
    if iteration:  # Megatron-Bridge never scales, whatever the config says
        return AudioScale(False, str(iteration.folder / RUN_CONFIG)) if _configured(settings, sources).is_on else None
    mark: Path | None = (
        automodel.mark_on_adapter(sources.adapter) if sources.adapter else automodel.mark_on_checkpoint(checkpoint)
    )
    try:
        recipe = adapter_recipe(sources.adapter) if sources.adapter else checkpoint_recipe(checkpoint)
    except RefusedError as error:
        if mark is None:
            return None
        raise RefusedError(f"{error}\nMend that file, or set {KEY}: true (false if it has force_hf: true).") from None
    if mark is None and recipe and automodel.is_its_recipe(recipe):
        mark = recipe.path
    return AudioScale(True, str(mark)) if mark and automodel.trained_its_own_model(recipe) else None


def _configured(settings: Settings, sources: ModelSources) -> AudioScale:
    is_on = bool(_audio_config(settings, sources).get("scale_input"))
    return AudioScale(is_on, str(sources.config_folder / "config.json"))


def _audio_config(settings: Settings, sources: ModelSources) -> dict[str, Any]:
    """Empty for a model that has no such tower."""
    if settings.model_name not in OMNI_LOADERS:
        return {}
    config = read_json(sources.config_folder / "config.json")
    section = config.get("audio_config") or config.get("sound_config")
    return section if isinstance(section, dict) else {}
