"""Reads the judge's config file as people type it, and refuses what would otherwise be ignored."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from avlm.config.keys import plain_key, suggest
from avlm.config.layers import DEFAULT, Override, build_config
from avlm.config.resolve import locate
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.evals.judge.config import KEY_VARIABLE, JudgeConfig, read_api_key
from avlm.evals.judge.prompt import JudgePrompt
from avlm.text_files import open_text

_KEYS = tuple(JudgeConfig.model_fields)
_REMARK_KEY = "system_prompt_deprecated"  # in the earlier tool's default file, which doesn't read it either
_PACKAGES = ("openai", "tenacity", "aiolimiter", "anyio")
# What other tools call our settings.
_OTHER_NAMES = {
    "url": "base_url", "api_base": "base_url", "api_url": "base_url", "endpoint": "base_url",
    "api_version": "base_url, ending in ?api-version=...", "model_name": "model", "judge_model": "model",
    "temp": "temperature", "reasoning": "reasoning_effort", "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_completion_tokens", "response_format": "structured_output", "workers": "max_workers",
    "num_workers": "max_workers", "concurrency": "max_workers", "retries": "max_retries",
    "timeout": "request_timeout_seconds", "prompt": "system_prompt", "rubric": "prompt_file",
    "max_samples": "max_llm_judge_samples", "limit": "max_llm_judge_samples",
}  # fmt: skip
# Here `none` is a model's name or a level of effort, or may be meant as `omit`. Only Python's `None` unsets them.
_NONE_IS_A_WORD = ("model", "reasoning_effort", "metadata_mode")


def prepare_judge(name: str, max_samples: int | None) -> tuple[JudgeConfig, str]:
    """The config and the API key. Refuses all that can be refused before a request."""
    if missing := [package for package in _PACKAGES if find_spec(package) is None]:
        raise RefusedError(f"the judge needs {', '.join(missing)}; in avlm's checkout, run `pip install '.[judge]'`")
    config = read_config(name, max_samples)
    JudgePrompt(config)  # reads prompt_file
    return config, read_api_key()


def read_config(name: str, max_samples: int | None = None) -> JudgeConfig:
    path = locate(name)
    given = _by_key(_read_pairs(path), path)
    layers = [Override(key, _as_meant(key, value, path), str(path)) for key, value in given.items() if key in _KEYS]
    if max_samples is not None:
        layers.append(Override("max_llm_judge_samples", max_samples, "the command line"))
    config = build_config(
        layers,
        lambda values, _: JudgeConfig(**values),
        if_missing=lambda key: f"{path}: {key} is not set, and has no default",
        secret=["base_url"],
    )
    _mention_overruled(config, path)
    return config


def _read_pairs(path: Path) -> list[tuple[str, Any]]:
    if path.suffix.lower() != ".json":
        return list(read_yaml_mapping(path).items())
    with open_text(path) as file:  # JSON may be indented by tabs, which YAML forbids
        text = file.read()
    try:
        content = json.loads(text, object_pairs_hook=tuple)  # a dict would hide a key that is given twice
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(content, tuple):
        raise RefusedError(f"{path} should hold a JSON object, not a {type(content).__name__}")
    return list(content)


def _by_key(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    given = {}
    for typed, value in pairs:
        key = plain_key(typed)
        if "api_key" in key:
            raise RefusedError(f"{path}: {typed} is not read; a key belongs in {KEY_VARIABLE}, and in no file")
        if key not in (*_KEYS, _REMARK_KEY):
            meant = _OTHER_NAMES.get(key) or suggest(key, _KEYS)
            mend = f"did you mean {meant}?" if meant else f"its settings are {', '.join(_KEYS)}"
            raise RefusedError(f"{path}: {typed} is not a setting of the judge; {mend}")
        if key in given:
            raise RefusedError(f"{path}: {key} is set twice")
        given[key] = value
    return given


def _as_meant(key: str, value: Any, path: Path) -> Any:
    text = str(value).strip()
    if text == "None" or text.lower() in ("", "null") or (text.lower() == "none" and key not in _NONE_IS_A_WORD):
        return None if key == "temperature" else DEFAULT  # left out of the request, unlike an absent one, which is 0
    if key == "prompt_file" and isinstance(value, str):
        return path.parent / os.path.expanduser(value)  # noqa: PTH111 (never raises)
    return value


def _mention_overruled(config: JudgeConfig, path: Path) -> None:
    changed = config.model_dump(exclude_defaults=True)
    if config.max_completion_tokens and "max_tokens" in config.model_fields_set:
        warn(f"{path}: max_tokens has no effect beside max_completion_tokens")
    for key in ("result_fields", "drop_failed"):
        if config.stats_only and key in changed:
            warn(f"{path}: {key} has no effect beside stats_only")
    for key in ("metadata_max_chars", "metadata_compact"):
        if config.metadata_mode == "omit" and key in changed:
            warn(f"{path}: {key} has no effect beside metadata_mode: omit")
