"""Whether the audio tower scales its input, as NeMo AutoModel's does and the published one doesn't. Needs no torch.

AutoModel builds Parakeet without passing `scale_input`, whose default multiplies the first layer's input by the root
of its width. It neither reads that key from a config nor writes it, so only who wrote the files tells.
"""

from typing import Any, NamedTuple

from avlm.checkpoints import automodel
from avlm.checkpoints.locate import read_json
from avlm.checkpoints.recipe import adapter_recipe, checkpoint_recipe
from avlm.config.part import spell_value
from avlm.config.spec import AnySpec, ModelSpec
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.families.sources import ModelSources

KEY = "audio_scale_input"


class AudioScale(NamedTuple):
    """The value of Parakeet's `scale_input`, and what decided it."""

    is_on: bool
    source: str


def choose_audio_scale(spec: ModelSpec, sources: ModelSources) -> AudioScale:
    if spec.weights.audio_scale_input is not None:
        return AudioScale(spec.weights.audio_scale_input, spec.source(KEY))
    if spec.continues_format_1 or not _audio_config(sources):
        return _configured(sources)
    trained = _trained(sources)
    if trained and trained.is_on and not spec.view.preset.builds_towers_as_trained:
        return AudioScale(False, f"preprocessing: {spec.view.preprocessing}")
    return trained or _configured(sources)


def with_trained_audio_scale(spec: AnySpec, sources: ModelSources) -> AnySpec:
    """Sets the key where training decides it. Otherwise it stays None, and the config decides."""
    if not _audio_config(sources):
        if spec.weights.audio_scale_input is not None:
            raise RefusedError(f"{spec.cite(KEY)} is for Nemotron Omni's audio tower, which this model lacks")
        return spec
    chosen = choose_audio_scale(spec, sources)
    if spec.view.include_audio:
        _warn_of_another_tower(spec, sources, chosen)
    if spec.weights.audio_scale_input is None and chosen != _configured(sources):
        return spec.with_value(KEY, chosen.is_on, chosen.source)
    return spec


def audio_details(spec: ModelSpec, sources: ModelSources) -> dict[str, str]:
    if not _audio_config(sources):
        return {}
    scale = choose_audio_scale(spec, sources)
    text = f"scale_input {spell_value(scale.is_on)} (from {scale.source})"
    if scale.is_on:
        text += ", as NeMo AutoModel trains it. A server such as vLLM runs it with false, and so hears sound otherwise"
    return {"audio tower": text}


def _warn_of_another_tower(spec: ModelSpec, sources: ModelSources, chosen: AudioScale) -> None:
    try:
        trained = _trained(sources)
    except RefusedError as error:
        warn(f"the audio tower can't be compared with training's: {error}", affects_scores=True)
        return
    runs = f"the audio tower runs with scale_input {spell_value(chosen.is_on)} (from {chosen.source})"
    if trained and trained.is_on != chosen.is_on:
        record = f"was trained with {spell_value(trained.is_on)}, as {trained.source} shows"
        warn(f"{runs}, but {record}", affects_scores=True)
    elif sources.adapter and not chosen.is_on and automodel.mark_on_checkpoint(sources.checkpoint):
        warn(
            f"{runs}, as the adapter's trainer builds it, but NeMo AutoModel wrote its base. "
            f"Set {KEY}: true if the adapter was trained with AutoModel's tower too",
            affects_scores=True,
        )


def _trained(sources: ModelSources) -> AudioScale | None:
    """As the last training had it. None if that built the tower from the config, as transformers does."""
    checkpoint = sources.checkpoint
    iteration = sources.megatron_adapter if sources.adapter else checkpoint.megatron
    if iteration:  # Megatron-Bridge never scales, whatever the config says
        return AudioScale(False, str(iteration.run_config_path)) if _configured(sources).is_on else None
    mark = automodel.mark_on_adapter(sources.adapter) if sources.adapter else automodel.mark_on_checkpoint(checkpoint)
    try:
        recipe = adapter_recipe(sources.adapter) if sources.adapter else checkpoint_recipe(checkpoint)
    except RefusedError as error:
        if mark is None:
            return None
        raise RefusedError(f"{error}\nMend that file, or set {KEY}: true (false if it has force_hf: true).") from None
    if mark is None and recipe and automodel.is_its_recipe(recipe):
        mark = recipe.path
    return AudioScale(True, str(mark)) if mark and automodel.trained_its_own_model(recipe) else None


def _configured(sources: ModelSources) -> AudioScale:
    is_on = bool(_audio_config(sources).get("scale_input"))
    return AudioScale(is_on, str(sources.config_folder / "config.json"))


def _audio_config(sources: ModelSources) -> dict[str, Any]:
    """Empty for a model that has no such tower."""
    config = read_json(sources.config_folder / "config.json")
    section = config.get("audio_config") or config.get("sound_config")
    return section if isinstance(section, dict) else {}
