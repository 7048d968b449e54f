"""Merges flags, environment, YAML and defaults, in that order of precedence, into `RunSpec`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from avlm.config import environment
from avlm.config.format_1 import continue_format_1
from avlm.config.keys import as_key, explain_unknown
from avlm.config.parallelism import wants_split
from avlm.config.parts import DEFAULT_OUTPUT_DIR, OMNI_LOADERS
from avlm.config.spec import KEYS, RunSpec
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import collect_warnings, warn
from avlm.errors import RefusedError, broken_rule

CHECKOUT_ROOT = Path(__file__).resolve().parents[2]
_LIMITS = {"max_video_frames": "0 is no limit", "max_new_tokens": "give a number"}
_INPUT_PATHS = ("data_path", "video_root", "model_path", "adapter_path", "hf_model_path")


class Override(NamedTuple):
    key: str
    value: object
    source: str


def resolve_spec(config: str | os.PathLike[str] | None, overrides: Sequence[Override] = ()) -> RunSpec:
    with collect_warnings() as warnings:
        spec = _resolve(config or environment.config_file(), overrides)
    return spec.model_copy(update={"warnings": warnings})


def _resolve(config: str | os.PathLike[str] | None, overrides: Sequence[Override]) -> RunSpec:
    environment.mention_bootstrap_variables()
    in_file = _from_yaml(locate(config)) if config else []
    variables = [Override(name.lower(), value, f"${name}") for name, value in environment.setting_variables().items()]
    overrides = [Override(as_key(key), value, source) for key, value, source in overrides]
    if unknown := _unknown_keys(overrides):
        raise RefusedError("\n".join(unknown))

    problems = [*_unknown_keys(in_file), *_repeated_keys(in_file), *_repeated_keys(overrides)]
    values, sources = _merge([layer for layer in (*in_file, *variables, *overrides) if layer.key in KEYS])
    try:
        spec = _validate(_with_absolute_paths(values), sources)
    except RefusedError as error:  # a misspelt key is the likely cause of a missing one
        raise RefusedError("\n".join([*problems, str(error)])) from None
    if spec.output.resume:
        spec = continue_format_1(spec)
    if problems:
        spec.refuse_new_run("\n".join(problems))
    _check_combination(spec)
    if spec.execution.engine != "megatron":
        environment.mention_bridge_variables()
    return spec


def locate(path: str | os.PathLike[str]) -> Path:
    """A path made absolute: under the base folder or, if it exists only there, under the checkout."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (unlike pathlib's, it leaves an unknown ~user alone)
    near, in_checkout = environment.base_folder() / expanded, CHECKOUT_ROOT / expanded
    # Installed from a wheel, the root is site-packages, where only paths into avlm itself mean anything.
    is_ours = (CHECKOUT_ROOT / "pyproject.toml").exists() or expanded.parts[:1] == ("avlm",)
    return in_checkout if is_ours and not os.path.exists(near) and os.path.exists(in_checkout) else near  # noqa: PTH110


def _from_yaml(path: Path) -> list[Override]:
    return [Override(as_key(key), value, str(path)) for key, value in read_yaml_mapping(path).items()]


def _unknown_keys(layers: Sequence[Override]) -> list[str]:
    return [
        f"{key} (from {source}) is not a setting; {explain_unknown(key)}"
        for key, _, source in layers
        if key not in KEYS
    ]


def _repeated_keys(layers: Sequence[Override]) -> list[str]:
    first: dict[str, Override] = {}
    problems = []
    for layer in layers:
        if (earlier := first.setdefault(layer.key, layer)).value != layer.value:
            problems.append(
                f"{layer.key} is given twice, as {earlier.value} (from {earlier.source}) and as {layer.value} "
                f"(from {layer.source}); a run takes one"
            )
    return problems


def _merge(layers: Sequence[Override]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values and their sources. `null` sets nothing, and `none` also takes back what a lower layer set."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, value, source in layers:
        word = value.strip().lower() if isinstance(value, str) else None
        if value is None or word in ("", "null"):
            continue
        if (key, word) == ("adapter_path", "none"):  # remembered, as it says that an adapter nearby is not wanted
            values[key], sources[key] = None, source
        elif word == "none" and key in _LIMITS:
            raise RefusedError(
                f"{key} is none (from {source}), which could mean no limit or the default; {_LIMITS[key]}"
            )
        elif (word == "none" and key != "inference_name") or (key, word) == ("max_inference_samples", "all"):
            values.pop(key, None)
            sources.pop(key, None)
        else:
            values[key], sources[key] = value, source
    return values, sources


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


def _validate(values: dict[str, Any], sources: dict[str, str]) -> RunSpec:
    try:
        return RunSpec.from_keys(values, sources)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = str(problem["loc"][1])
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


def _check_combination(spec: RunSpec) -> None:
    if spec.execution.engine == "megatron" and spec.weights.model_name not in OMNI_LOADERS:
        raise RefusedError(f"{spec.cite('engine')} runs only Nemotron Omni, not {spec.cite('model_name')}")
    if (key := wants_split(spec)) and (spec.weights.model_name not in OMNI_LOADERS or spec.execution.engine == "plain"):
        raise RefusedError(f"{spec.cite(key)}: only Nemotron Omni on engine fast or megatron can be split")
    if spec.weights.trust_remote_code and spec.execution.engine != "plain":
        raise RefusedError(f"{spec.cite('trust_remote_code')} needs engine: plain")
    if spec.weights.vision_projector_activation != "relu2" and (
        spec.weights.model_name not in OMNI_LOADERS or spec.weights.trust_remote_code
    ):
        raise RefusedError(f"{spec.cite('vision_projector_activation')} is for Nemotron Omni without remote code")
    if spec.weights.is_fsdp is not None and spec.weights.model_name != "nemotron_omni_mbridge":
        warn(f"{spec.cite('is_fsdp')} has no effect: it describes Megatron checkpoints")
    if spec.execution.batch_size and spec.execution.engine != "fast":
        warn(f"{spec.cite('batch_size')} has no effect: engine {spec.execution.engine} answers one row at a time")
    if spec.data.max_inference_samples_seed >= 0 and not spec.data.max_inference_samples:
        warn(f"{spec.cite('max_inference_samples_seed')} has no effect without max_inference_samples")
