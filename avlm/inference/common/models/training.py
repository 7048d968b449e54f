"""Makes what training recorded the default of a run's settings. Needs no torch."""

from avlm.config.settings import Settings, spell_value
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.inference.common.models.audio_scale import with_trained_audio_scale
from avlm.inference.common.models.projector import with_trained_projector
from avlm.inference.common.models.sources import ModelSources
from avlm.inference.common.models.trained_frames import FRAME_KEYS, recorded_frame_settings


def as_trained(settings: Settings, sources: ModelSources) -> Settings:
    """The settings, with training's value for each key that is unset, and the file that records it as its source.

    A run that began in format 1 keeps its settings, and is only told where they differ from training's.
    """
    settings = _with_trained_frames(settings, sources)
    return with_trained_projector(with_trained_audio_scale(settings, sources), sources)


def _with_trained_frames(settings: Settings, sources: ModelSources) -> Settings:
    open_keys = [key for key in FRAME_KEYS if not settings.is_set(key) and not settings.continues_format_1]
    record = recorded_frame_settings(sources)
    if unknown := [key for key in open_keys if key in record and record[key].problem]:
        problems = "\n".join(dict.fromkeys(record[key].problem for key in unknown))
        raise RefusedError(f"{problems}\nMend that file, or set {', '.join(unknown)} to what training used.")
    for key, recorded in record.items():
        if recorded.problem:
            warn(f"{settings.cite(key)} can't be compared with training's: {recorded.problem}", affects_scores=True)
        elif key in open_keys:
            settings = settings.with_value(key, recorded.value, str(recorded.path))
        elif max(recorded.value, 0) != max(getattr(settings, key), 0):  # any cap below 1 is none
            trained = f"the model was trained with {spell_value(recorded.value)}, as {recorded.path} says"
            warn(f"{settings.cite(key)}, but {trained}", affects_scores=True)
    return settings
