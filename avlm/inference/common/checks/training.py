"""Compares a run's frame settings with those that training recorded beside its checkpoint."""

from collections import deque
from pathlib import Path
from typing import Any

from avlm.checkpoints.megatron.index import RUN_CONFIG
from avlm.config.settings import Settings
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.inference.common.models.sources import ModelSources

AUTOMODEL_RECIPE = "config.yaml"
_RECORDED_AS = {
    "video_fps": ("video_sample_fps", "video_fps"),
    "max_video_frames": ("max_video_frames",),
    "resize": ("resize_to_512",),
}


def warn_of_other_frame_settings(settings: Settings, sources: ModelSources) -> None:
    path = _recipe_file(sources)
    try:
        recipe = read_yaml_mapping(path) if path else {}
    except RefusedError as error:
        warn(f"the frame settings can't be compared with training's: {error}")
        return
    for key, names in _RECORDED_AS.items():
        recorded = _find(recipe, names)
        if (number := _as_number(recorded)) is not None and max(number, 0) != max(getattr(settings, key), 0):
            warn(f"{settings.cite(key)}, but the model was trained with {recorded}, as {path} says")


def _recipe_file(sources: ModelSources) -> Path | None:
    """That of the last training, which is the adapter's if there is one."""
    if not sources.adapter and not sources.checkpoint.is_sft:
        return None
    folder = sources.adapter or sources.checkpoint.folder
    # AutoModel's lies in the step's folder, above model/ and model/consolidated/.
    steps = [inner.parent for inner in (folder, folder.parent) if inner.name == "model"]
    files = [folder / RUN_CONFIG, *(step / AUTOMODEL_RECIPE for step in (*steps, folder))]
    return next((file for file in files if file.is_file()), None)


def _find(recipe: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Recipes nest these keys in different places. The outermost counts, and validation's doesn't."""
    sections = deque([recipe])
    while sections:
        section = sections.popleft()
        for name in names:
            if section.get(name) is not None:
                return section[name]
        sections += (part for key, part in section.items() if isinstance(part, dict) and not str(key).startswith("val"))
    return None


def _as_number(value: Any) -> float | None:
    try:
        return float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except (TypeError, ValueError):
        return None
