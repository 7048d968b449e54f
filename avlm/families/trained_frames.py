"""The frame settings that a model's last training recorded. Needs no torch."""

import json
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError

from avlm.checkpoints import automodel
from avlm.checkpoints.locate import Checkpoint, read_json
from avlm.checkpoints.recipe import EXPORTED_KEY, Recipe, adapter_recipe, checkpoint_recipe
from avlm.config.part import spell_value
from avlm.config.spec import SETTINGS, AnySpec, ModelSpec
from avlm.console import warn
from avlm.errors import RefusedError, broken_rule
from avlm.families.sources import ModelSources

# Our keys, and their names in the recipes of the playbooks and of stock Megatron-Bridge.
_RECORDED_AS = {
    "video_fps": ("video_sample_fps", "video_fps"),
    "max_video_frames": ("max_video_frames",),
    "resize": ("resize_to_512",),
}
FRAME_KEYS = tuple(_RECORDED_AS)
# AutoModel's own collator has no rate: it spreads a fixed number of frames over any clip.
_STOCK_COLLATOR = "nemo_automodel.components.datasets.vlm.collate_fns.nemotron_omni_collate_fn"
_STOCK_FRAMES = {"video_fps": 0.0, "max_video_frames": 8}


class Recorded(NamedTuple):
    """One setting of a recipe: its value, or why that is unknown."""

    value: Any = None
    path: Path | None = None
    problem: str = ""


def with_trained_frames(spec: AnySpec, sources: ModelSources) -> AnySpec:
    """A run that began in format 1 keeps its settings, and is only told where they differ from training's."""
    open_keys = [key for key in FRAME_KEYS if not spec.is_set(key) and not spec.continues_format_1]
    record = _recorded_frame_settings(sources)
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


def _recorded_frame_settings(sources: ModelSources) -> dict[str, Recorded]:
    """By our key. The adapter was trained last, so its base counts only if the adapter records none."""
    try:
        adapter = sources.adapter or sources.shown_like
        recipe = adapter_recipe(adapter, sources.megatron_adapter or sources.megatron_shown_like) if adapter else None
        return _frame_settings_in(recipe) or _frame_settings_in(_recipe_of(sources.checkpoint))
    except RefusedError as error:
        return dict.fromkeys(FRAME_KEYS, Recorded(problem=str(error)))


def _recipe_of(checkpoint: Checkpoint) -> Recipe | None:
    """Any tool may leave a config.yaml with a model. Only a training step's has to be readable."""
    try:
        return checkpoint_recipe(checkpoint)
    except RefusedError as error:
        if checkpoint.is_sft or automodel.mark_on_checkpoint(checkpoint):
            raise
        warn(f"no frame settings are taken from {error}")
        return None


def _frame_settings_in(recipe: Recipe | None) -> dict[str, Recorded]:
    if recipe is None:
        return {}
    found = {key: recipe.find(*names) for key, names in _RECORDED_AS.items()}
    record = {key: _validated(key, values, recipe.path) for key, values in found.items() if values}
    if "video_fps" not in record and _STOCK_COLLATOR in recipe.targets():
        return {key: Recorded(value, recipe.path) for key, value in _STOCK_FRAMES.items()} | record
    if recipe.find("video_nframes") and not recipe.find("video_sample_fps", "max_video_frames"):
        return record | _as_stock_bridge_reads_them(recipe, record.get("video_fps"))
    return record


def _as_stock_bridge_reads_them(recipe: Recipe, rate: Recorded | None) -> dict[str, Recorded]:
    """It rounds the rate down, and where that gives 0 spreads `video_nframes` frames over the clip."""
    record = {}
    if rate and not rate.problem:
        record["video_fps"] = rate._replace(value=float(int(rate.value)))
        if rate.value < 1:
            record["max_video_frames"] = _validated("max_video_frames", recipe.find("video_nframes"), recipe.path)
    if modes := recipe.find("temporal_video_resize_mode"):
        record["resize"] = _validated("resize", [mode == "fixed_512" for mode in modes], recipe.path)
    return record


def _validated(key: str, values: list[Any], path: Path) -> Recorded:
    field = SETTINGS[key]
    kind: Any = Annotated[field.annotation, field]
    try:
        distinct = set(map(TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python, values))
    except ValidationError as error:
        first = error.errors()[0]
        return Recorded(problem=f"{path} records {first['input']!r} for {key}, which {broken_rule(first['msg'])}")
    if len(distinct) > 1:
        return Recorded(problem=f"{path} records several values for {key}: {', '.join(map(str, sorted(distinct)))}")
    return Recorded(distinct.pop(), path)


def frames_to_export(spec: ModelSpec, sources: ModelSources) -> dict[str, Any]:
    """What training recorded. A set value counts only where the recipe leaves doubt, as a run's config may be stale."""
    record = _recorded_frame_settings(sources)
    values = {key: spec.value(key) if recorded.problem else recorded.value for key, recorded in record.items()}
    for key in FRAME_KEYS:
        if spec.source(key).startswith("--") and values.get(key) != spec.value(key):
            raise RefusedError(f"an export has no use for {spec.cite(key)}: it keeps what training recorded")
    return values


def write_frames(values: dict[str, Any], config: Path) -> None:
    """Into an export's config, so that it runs with the same defaults as its checkpoint."""
    if values:
        recorded = {_RECORDED_AS[key][0]: value for key, value in values.items()}
        config.write_text(json.dumps(read_json(config) | {EXPORTED_KEY: recorded}, indent=2) + "\n")
