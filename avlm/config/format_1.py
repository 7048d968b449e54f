"""Settings for going on with a run that was begun in format 1, before training's choices became the defaults."""

import json
from typing import Any

from avlm.config.spec import RUN_INFO, RunSpec

_NEW_DEFAULTS = ("video_fps", "max_video_frames", "resize", "vision_projector_activation")


def continue_format_1(spec: RunSpec) -> RunSpec:
    """If the run folder holds such a run, marks the settings, and fills those that are open as it recorded them."""
    recorded = _recorded_settings(spec)
    if recorded is None:
        return spec.with_format_1(False)
    for key in _NEW_DEFAULTS:
        if key in recorded and not spec.is_set(key):
            spec = spec.with_value(key, recorded[key], str(spec.run_dir / RUN_INFO))
    return spec.with_format_1(True)


def _recorded_settings(spec: RunSpec) -> dict[str, Any] | None:
    try:
        info = json.loads((spec.run_dir / RUN_INFO).read_bytes())
        return dict(info["settings"]) if info.get("begun_in_format", 1) == 1 else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # no run, or one that a resume will refuse
        return None
