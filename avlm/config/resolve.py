"""Merges flags, environment, YAML and defaults, in that order of precedence, into `Settings`."""

import difflib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from avlm.config import environment
from avlm.config.parallelism import wants_split
from avlm.config.settings import KEYS, OMNI_LOADERS, Settings
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import warn
from avlm.errors import RefusedError, broken_rule

DEFAULT_OUTPUT_DIR = "avlm/inference/outputs"
CHECKOUT_ROOT = Path(__file__).resolve().parents[2]
_INPUT_PATHS = ("data_path", "video_root", "model_path", "adapter_path", "hf_model_path")


class Override(NamedTuple):
    key: str
    value: object
    source: str


def resolve_settings(config: str | os.PathLike[str] | None, overrides: Sequence[Override] = ()) -> Settings:
    environment.mention_bootstrap_variables()
    config = config or environment.config_file()
    layers = _from_yaml(locate(config)) if config else []
    layers += [Override(name.lower(), value, f"${name}") for name, value in environment.setting_variables().items()]
    for override in overrides:
        _refuse_near_miss(override)
        if override.key not in KEYS:
            raise RefusedError(f"{override.key} (from {override.source}) is not a setting")

    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, value, source in (*layers, *overrides):
        if value is None or (isinstance(value, str) and value.strip().lower() in ("", "null")):
            continue
        removes_adapter = key == "adapter_path" and str(value).lower() == "none"
        values[key], sources[key] = None if removes_adapter else value, source

    settings = _validate(_with_absolute_paths(values), sources)
    _check_combination(settings)
    if settings.engine != "megatron":
        environment.mention_bridge_variables()
    return settings


def locate(path: str | os.PathLike[str]) -> Path:
    """A path made absolute: under the base folder or, if it exists only there, under the checkout."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (unlike pathlib's, it leaves an unknown ~user alone)
    near, in_checkout = environment.base_folder() / expanded, CHECKOUT_ROOT / expanded
    # Installed from a wheel, the root is site-packages, where only paths into avlm itself mean anything.
    is_ours = (CHECKOUT_ROOT / "pyproject.toml").exists() or expanded.parts[:1] == ("avlm",)
    return in_checkout if is_ours and not os.path.exists(near) and os.path.exists(in_checkout) else near  # noqa: PTH110


def suggest(key: str, known: Iterable[str]) -> str | None:
    """The known key that `key` nearly is."""
    by_spelling = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(key.lower().strip().replace("-", "_"), by_spelling, n=1, cutoff=0.8)
    return by_spelling[matches[0]] if matches else None


def _from_yaml(path: Path) -> list[Override]:
    layers = []
    for key, value in read_yaml_mapping(path).items():
        layer = Override(key, value, str(path))
        _refuse_near_miss(layer)
        if key in KEYS:
            layers.append(layer)
        else:
            warn(f"{path}: {key} is not a setting, and has no effect")
    return layers


def _refuse_near_miss(layer: Override) -> None:
    if layer.key not in KEYS and (meant := suggest(layer.key, KEYS)):
        raise RefusedError(f"{layer.key} (from {layer.source}) is not a setting; did you mean {meant}?")


def _with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    values = dict(values)
    for key in _INPUT_PATHS:
        if isinstance(values.get(key), str | os.PathLike):
            path = locate(values[key])
            if key in ("data_path", "video_root") or os.path.exists(path):  # noqa: PTH110 (others may be hub ids)
                values[key] = str(path)
    if isinstance(values.get("data_path"), str):
        values.setdefault("video_root", Path(values["data_path"]).parent)
    output = values.get("base_output_dir", DEFAULT_OUTPUT_DIR)
    if isinstance(output, str | os.PathLike):
        values["base_output_dir"] = environment.base_folder() / os.path.expanduser(output)  # noqa: PTH111
    return values


def _validate(values: dict[str, Any], sources: dict[str, str]) -> Settings:
    try:
        return Settings(**values, sources=sources)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = str(problem["loc"][0])
            if problem["type"] != "missing":
                given = problem["input"]
                shown = f"a {type(given).__name__}" if isinstance(given, list | dict) else repr(given)
                rule = broken_rule(problem["msg"])
                problems.append(f"{key} is {shown} (from {sources[key]}), but {rule}")
            elif key != "video_root":
                problems.append(
                    f"{key} is not set; put it in the file given by --config, or pass --{key.replace('_', '-')}"
                )
        raise RefusedError("\n".join(problems)) from None


def _check_combination(settings: Settings) -> None:
    if settings.engine == "megatron" and settings.model_name not in OMNI_LOADERS:
        raise RefusedError(f"{settings.cite('engine')} runs only Nemotron Omni, not {settings.cite('model_name')}")
    if (key := wants_split(settings)) and (settings.model_name not in OMNI_LOADERS or settings.engine == "plain"):
        raise RefusedError(f"{settings.cite(key)}: only Nemotron Omni on engine fast or megatron can be split")
    if settings.trust_remote_code and settings.engine != "plain":
        raise RefusedError(f"{settings.cite('trust_remote_code')} needs engine: plain")
    if settings.vision_projector_activation != "relu2" and (
        settings.model_name not in OMNI_LOADERS or settings.trust_remote_code
    ):
        raise RefusedError(f"{settings.cite('vision_projector_activation')} is for Nemotron Omni without remote code")
    if settings.is_fsdp is not None and settings.model_name != "nemotron_omni_mbridge":
        warn(f"{settings.cite('is_fsdp')} has no effect: it describes Megatron checkpoints")
    if settings.batch_size and settings.engine != "fast":
        warn(f"{settings.cite('batch_size')} has no effect: engine {settings.engine} answers one row at a time")
    if settings.max_inference_samples_seed >= 0 and not settings.max_inference_samples:
        warn(f"{settings.cite('max_inference_samples_seed')} has no effect without max_inference_samples")
