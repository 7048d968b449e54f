"""The variables of the pipeline and its stages, typed."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from avlm.config.environment import base_folder, explicit_names, variables
from avlm.config.layers import Override, build_config
from avlm.errors import RefusedError

Stage = Literal["inference", "mcq", "judge", "judge_eval", "judge_summary"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class PipelineSettings(BaseModel):
    """Each field is a variable of that name in upper case."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    stages: tuple[Stage, ...] = STAGES
    inference_backend: str | None = None
    inference_dir: Path | None = None
    pipeline_log_dir: Path | None = None
    pipeline_poll_seconds: float = Field(60, gt=0)
    vlm_scorer_config: Path | None = None
    max_llm_judge_samples: PositiveInt | None = None
    judge_venv_path: str | None = None
    dry_run: bool = False

    @field_validator("stages", mode="before")
    @classmethod
    def _in_their_own_order(cls, text: str) -> Any:
        names = re.findall(r"[^\s,;]+", text.lower())
        if not names or not set(names) <= set(STAGES):
            raise ValueError(f"should list some of {', '.join(STAGES)}")
        return tuple(stage for stage in STAGES if stage in names)


VARIABLES = tuple(map(str.upper, PipelineSettings.model_fields))


def read_settings(names: Iterable[str] = VARIABLES) -> PipelineSettings:
    given = {name: variables[name] for name in names if variables.get(name, "").strip() not in ("", "null")}
    layers = [Override(name.lower(), value, "the environment") for name, value in given.items()]
    return build_config(layers, lambda values, _: PipelineSettings(**values), lambda _: None, spell=str.upper)


def is_explicit(name: str) -> bool:
    """Rather than inherited, as training's variables are by the pipelines that its watcher starts."""
    listed = explicit_names()
    return bool(variables.get(name, "").strip()) and (listed is None or name in listed)


def find_given(path: Path) -> Path:
    """A relative path starts at the top of the checkout or, if it exists only there, at the working directory."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (never raises)
    at_top, here = base_folder() / expanded, expanded.absolute()
    if not here.exists():
        return at_top
    if at_top.exists() and not here.samefile(at_top):
        raise RefusedError(f"{path} could be {here} or {at_top}; give the whole path")
    return here
