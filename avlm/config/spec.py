"""Specs: the parts that make a model, and those that make a run. Users' keys are flat, and each lies in one part."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from avlm.config.part import Part, on_resume
from avlm.config.parts import Data, Execution, Output, SamplingSpec, View, Weights
from avlm.console import RunWarning

RUN_INFO = "run_info.json"  # in the run folder
_PART_NAMES = ("weights", "data", "output", "view", "sampling", "execution")  # in the order that users are shown


class ModelSpec(BaseModel):
    """All that loading or exporting a model takes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    weights: Weights
    view: View
    sampling: SamplingSpec
    execution: Execution
    warnings: list[RunWarning] = Field(default_factory=list)  # given while the keys were read

    @classmethod
    def part_types(cls) -> dict[str, Any]:
        return {name: cls.model_fields[name].annotation for name in _PART_NAMES if name in cls.model_fields}

    @classmethod
    def from_keys(cls, values: Mapping[str, Any], sources: Mapping[str, str]) -> Self:
        """Takes the keys that belong to this kind of spec."""
        parts: dict[str, dict[str, Any]] = {name: {"sources": {}} for name in cls.part_types()}
        for key, value in values.items():
            if (part := parts.get(_PART_OF[key])) is not None:
                part[key] = value
                if key in sources:
                    part["sources"][key] = sources[key]
        return cls.model_validate(parts)

    def by_key(self) -> dict[str, Any]:
        """Every setting, flat, as JSON has it."""
        parts = (getattr(self, name) for name in self.part_types())
        return {k: v for part in parts for k, v in part.model_dump(mode="json", exclude={*Part.model_fields}).items()}

    def _part_with(self, key: str) -> Part:
        return getattr(self, _PART_OF[key])

    def value(self, key: str) -> Any:
        return getattr(self._part_with(key), key)

    def source(self, key: str) -> str:
        return self._part_with(key).source(key)

    def is_set(self, key: str) -> bool:
        return self._part_with(key).is_set(key)

    def cite(self, key: str) -> str:
        return self._part_with(key).cite(key)

    def with_value(self, key: str, value: object, source: str | None = None) -> Self:
        """A copy with another value, which must be valid already. Without a `source`, the key keeps its own."""
        part = self._part_with(key)
        sources = part.sources | {key: source} if source else part.sources
        return self.model_copy(update={_PART_OF[key]: part.model_copy(update={key: value, "sources": sources})})

    def with_values(self, **values: object) -> Self:
        spec = self
        for key, value in values.items():
            spec = spec.with_value(key, value)
        return spec

    @property
    def continues_format_1(self) -> bool:
        return self.weights.continues_format_1

    def with_format_1(self, continues: bool) -> Self:
        mark = {"continues_format_1": continues}
        return self.model_copy(update={name: getattr(self, name).model_copy(update=mark) for name in self.part_types()})

    def refuse_new_run(self, problem: str) -> None:
        self.weights.refuse_new_run(problem)


class RunSpec(ModelSpec):
    """One model answering one file of rows into one run folder."""

    data: Data
    output: Output

    @property
    def run_dir(self) -> Path:
        return self.output.base_output_dir / self.output.inference_name


AnySpec = TypeVar("AnySpec", bound=ModelSpec)
_PART_OF = {key: name for name, part in RunSpec.part_types().items() for key, _ in part.settings()}
SETTINGS = {key: field for part in RunSpec.part_types().values() for key, field in part.settings()}
KEYS = tuple(SETTINGS)
# Training may have recorded these, so they are known only once the checkpoint is found.
TRAINED_KEYS = ("video_fps", "max_video_frames", "resize", "audio_scale_input", "vision_projector_activation")


def changed_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """How two specs, each given `by_key`, differ in what a resume must keep."""
    may_change = ("free",) if after["reproducible"] else ("free", "rounding")
    changes = []
    for key, field in SETTINGS.items():
        was = before.get(key, field.default)  # a run from before a setting existed behaved as its default does
        if on_resume(field) not in may_change and was != after.get(key, field.default):
            changes.append(f"{key} was {was} and is {after.get(key, field.default)}")
    return changes
