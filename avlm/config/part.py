"""What all parts of a spec share: values that know their source, and whether a resume may change them."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from avlm.console import warn
from avlm.errors import RefusedError

DEFAULT_SOURCE = "default"
OnResume = Literal["fixed", "rounding", "free"]
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def _setting(on_resume: OnResume, default: Any, meaning: str, **bounds: Any) -> Any:
    return Field(default, description=meaning, json_schema_extra={"on_resume": on_resume}, **bounds)


fixed = partial(_setting, "fixed")  # it changes the answers, so a resume must keep it
rounding = partial(_setting, "rounding")  # it moves only the rounding, so a resume must keep it if `reproducible`
free = partial(_setting, "free")  # it changes no answer, or what it names is compared in another way


def on_resume(field: FieldInfo) -> object:
    return field.json_schema_extra["on_resume"] if isinstance(field.json_schema_extra, dict) else "fixed"


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    """The words that a setting takes, if it takes only those."""
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def spell_value(value: object) -> str:
    """A setting's value as it is shown to users."""
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, sort_keys=True)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


class Part(BaseModel):
    """Some of a run's settings, typed and frozen, each with its source."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    sources: dict[str, str] = Field(default_factory=dict)
    continues_format_1: bool = False  # the run was begun in a folder of that format

    @classmethod
    def settings(cls) -> Iterator[tuple[str, FieldInfo]]:
        return ((key, field) for key, field in cls.model_fields.items() if key not in Part.model_fields)

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, info: ValidationInfo) -> Any:
        key = str(info.field_name)
        field = cls.model_fields[key]
        if isinstance(value, bool) and bool not in (field.annotation, *get_args(field.annotation)):
            raise ValueError("it is not a switch; give a value, or none to unset it")  # or True would count as 1
        if isinstance(value, str) and (choices_of(field) or key == "device"):
            word = value.strip().lower().removeprefix("torch.")
            return _DTYPE_NAMES.get(word, word)
        return str(value) if isinstance(value, Path) else value

    def source(self, key: str) -> str:
        return self.sources.get(key, DEFAULT_SOURCE)

    def is_set(self, key: str) -> bool:
        return self.source(key) != DEFAULT_SOURCE

    def cite(self, key: str) -> str:
        """A setting as messages name it."""
        value = getattr(self, key)
        return f"{key} {spell_value(value) if isinstance(value, dict) else value} (from {self.source(key)})"

    def refuse_new_run(self, problem: str) -> None:
        """Refuses what format 1 allowed. A run that was begun then may finish, with the problem as a warning."""
        if not self.continues_format_1:
            raise RefusedError(problem)
        warn(f"this run goes on as it began, though a new one would be refused: {problem}", affects_scores=True)
