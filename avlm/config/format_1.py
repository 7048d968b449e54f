"""Settings for going on with a run that was begun in format 1, before training's choices became the defaults."""

import json
from typing import Any

from avlm.config.settings import RUN_INFO, Settings

_NEW_DEFAULTS = ("video_fps", "max_video_frames", "resize", "vision_projector_activation")


def continue_format_1(settings: Settings) -> Settings:
    """If the run folder holds such a run, marks the settings, and fills those that are open as it recorded them."""
    recorded = _recorded_settings(settings)
    if recorded is None:
        return settings.model_copy(update={"continues_format_1": False})
    for key in _NEW_DEFAULTS:
        if key in recorded and not settings.is_set(key):
            settings = settings.with_value(key, recorded[key], str(settings.run_dir / RUN_INFO))
    return settings.model_copy(update={"continues_format_1": True})


def _recorded_settings(settings: Settings) -> dict[str, Any] | None:
    try:
        info = json.loads((settings.run_dir / RUN_INFO).read_bytes())
        return dict(info["settings"]) if info.get("begun_in_format", 1) == 1 else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # no run, or one that a resume will refuse
        return None
