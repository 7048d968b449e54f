"""The judge's settings, and its key."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator
from pydantic_core import from_json

from avlm.config.resolve import locate, suggest
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import warn
from avlm.errors import RefusedError, broken_rule
from avlm.text_files import open_text

KEY_VARIABLE = "CLIENT_API_KEY"
ResultField = Literal[
    "index", "id", "score", "pred", "gt", "conversation", "reasoning", "strengths", "weaknesses", "class", "metadata",
    "metadata_alignment", "model_used", "metadata_mode_used", "raw_response_text",
]  # fmt: skip
# The earlier tool's files have these, mostly for its model-written summary.
_UNUSED_KEYS = (
    "summary_chunk_max_chars", "summary_max_workers", "summary_request_timeout_seconds", "system_prompt_deprecated",
)  # fmt: skip


class JudgeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    # Who is asked
    base_url: str
    model: str
    temperature: float = Field(0, ge=0)
    max_tokens: PositiveInt = 1000
    max_completion_tokens: PositiveInt | None = None  # sent instead: reasoning models refuse max_tokens
    structured_output: bool = False

    # How hard
    max_workers: PositiveInt = 10
    api_rate_limit: float = Field(0.01, ge=0)
    max_retries: PositiveInt = 10  # attempts, the first included
    retry_delay: float = Field(0.1, ge=0)
    request_timeout_seconds: float = Field(60, gt=0)
    per_entry_timeout_seconds: float = Field(180, gt=0)

    # What is asked
    prompt_file: Path | None = None
    system_prompt: str = ""
    user_prompt: str = ""
    metadata_mode: Literal["user", "system", "omit", "auto"] = "auto"
    metadata_max_chars: int = Field(0, ge=0)
    metadata_compact: bool = True
    max_llm_judge_samples: PositiveInt | None = None

    # What is written
    stats_only: bool = False
    drop_failed: bool = False
    result_fields: Annotated[tuple[ResultField, ...], Field(min_length=1)] = get_args(ResultField)

    @field_validator("result_fields", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("base_url")
    @classmethod
    def _is_a_plain_url(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("should be a URL such as http://localhost:8000/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError(f"is recorded with the results, so it may hold no password or query; use {KEY_VARIABLE}")
        return parts.geturl().rstrip("/")


def read_config(name: str, max_samples: int | None = None) -> JudgeConfig:
    path = locate(name)
    values = {}
    for key, value in _read_mapping(path).items():
        if key in JudgeConfig.model_fields:
            if value is not None and str(value).strip():
                values[key] = value
        elif "api_key" in key.lower():
            raise RefusedError(f"{path}: {key} is not read; a key belongs in {KEY_VARIABLE}, and in no file")
        elif key not in _UNUSED_KEYS and (meant := suggest(key, JudgeConfig.model_fields)):
            raise RefusedError(f"{path}: {key} is not a setting of the judge; did you mean {meant}?")
        else:
            warn(f"{path}: {key} is not a setting of this judge, and has no effect")
    if max_samples:
        values["max_llm_judge_samples"] = max_samples
    if isinstance(values.get("prompt_file"), str):
        values["prompt_file"] = path.parent / os.path.expanduser(values["prompt_file"])  # noqa: PTH111 (never raises)
    try:
        config = JudgeConfig(**values)
    except ValidationError as error:
        problems = {problem["loc"][0]: _explain(problem) for problem in reversed(error.errors())}
        raise RefusedError("\n".join(f"{path}: {key} {text}" for key, text in reversed(problems.items()))) from None
    _mention_overruled(config, path)
    return config


def read_api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key:
        raise RefusedError(f"{KEY_VARIABLE} is not set; if the endpoint needs no key, set it to `none`")
    if not (key.isascii() and key.isprintable()):
        raise RefusedError(f"{KEY_VARIABLE} holds a line break or another character that can't be sent")
    return key


def _read_mapping(path: Path) -> dict[str, Any]:
    if path.suffix.lower() != ".json":
        return read_yaml_mapping(path)
    with open_text(path) as file:  # JSON may be indented by tabs, which YAML forbids
        text = file.read()
    try:
        content = from_json(text)
    except ValueError as error:
        raise RefusedError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise RefusedError(f"{path} should hold a JSON object, not a {type(content).__name__}")
    return content


def _explain(problem: Any) -> str:
    if problem["type"] == "missing":
        return "is not set, and has no default"
    rule = broken_rule(problem["msg"])
    return rule if problem["loc"][0] == "base_url" else f"is {problem['input']!r}, but {rule}"


def _mention_overruled(config: JudgeConfig, path: Path) -> None:
    for key, winner in (("max_tokens", "max_completion_tokens"), ("result_fields", "stats_only")):
        if key in config.model_fields_set and getattr(config, winner):
            warn(f"{path}: {key} has no effect beside {winner}")
