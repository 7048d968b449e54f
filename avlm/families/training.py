"""Makes what training recorded the default of a run's settings. Needs no torch."""

from avlm.config.part import spell_value
from avlm.config.spec import AnySpec
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.families.omni.audio_scale import with_trained_audio_scale
from avlm.families.omni.projector import with_trained_projector
from avlm.families.sources import ModelSources
from avlm.families.trained_frames import FRAME_KEYS, recorded_frame_settings


def as_trained(spec: AnySpec, sources: ModelSources) -> AnySpec:
    """The settings, with training's value for each key that is unset, and the file that records it as its source.

    A run that began in format 1 keeps its settings, and is only told where they differ from training's.
    """
    spec = _with_trained_frames(spec, sources)
    return with_trained_projector(with_trained_audio_scale(spec, sources), sources)


def _with_trained_frames(spec: AnySpec, sources: ModelSources) -> AnySpec:
    open_keys = [key for key in FRAME_KEYS if not spec.is_set(key) and not spec.continues_format_1]
    record = recorded_frame_settings(sources)
    if unknown := [key for key in open_keys if key in record and record[key].problem]:
        problems = "\n".join(dict.fromkeys(record[key].problem for key in unknown))
        raise RefusedError(f"{problems}\nMend that file, or set {', '.join(unknown)} to what training used.")
    for key, recorded in record.items():
        if recorded.problem:
            warn(f"{spec.cite(key)} can't be compared with training's: {recorded.problem}", affects_scores=True)
        elif key in open_keys:
            spec = spec.with_value(key, recorded.value, str(recorded.path))
        elif max(recorded.value, 0) != max(spec.value(key), 0):  # any cap below 1 is none
            trained = f"the model was trained with {spell_value(recorded.value)}, as {recorded.path} says"
            warn(f"{spec.cite(key)}, but {trained}", affects_scores=True)
    return spec
