"""How the vision tower fits its square table of positions to a frame.

The published model scales the table to the frame's longer side and crops it. With `radio_interpolate_only_cpe`, which
is Bridge 0.5's default, Megatron stretches the whole table over the frame.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.families.sources import ModelSources

KEY = "radio_interpolate_only_cpe"
_CROPS_FIRST = "radio_cpe_aspect_ratio_select"


def stretched_by(spec: ModelSpec, sources: ModelSources) -> Path | None:
    """The recipe that has this run stretch the table. An untrained base has the published model's way."""
    iteration = sources.last_bridge_training
    if iteration is None:
        return None
    path, saved = iteration.run_config_path, iteration.section("model")
    if saved.get(_CROPS_FIRST) and spec.execution.engine != "megatron":
        spec.refuse_new_run(f"{path} sets {_CROPS_FIRST}, which only engine megatron follows")
    if not saved.get(KEY):
        return None
    if spec.continues_format_1 or not spec.view.preset.builds_towers_as_trained:
        cause = "as this run began" if spec.continues_format_1 else f"as preprocessing is {spec.view.preprocessing}"
        warn(f"{path} sets {KEY}, but frames get their positions as if it were false, {cause}", affects_scores=True)
        return None
    return path


def position_details(recipe: Path | None) -> dict[str, str]:
    return {"frame positions": f"stretched over the frame (from {KEY} in {recipe})"} if recipe else {}


def stretch_positions(embeddings: Any, is_on: bool) -> None:
    def stretched(grid: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        table = embeddings.position_embedding[0].T.unflatten(1, (embeddings.max_rows, embeddings.max_cols))
        fitted = F.interpolate(table[None].float(), size=tuple(grid), mode="bilinear", align_corners=False)
        return fitted.to(dtype).flatten(2).transpose(1, 2)

    vars(embeddings).pop("_interpolate_position_embedding", None)
    if is_on:
        embeddings._interpolate_position_embedding = stretched
