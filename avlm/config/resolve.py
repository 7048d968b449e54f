"""Merges flags, environment, YAML and defaults, in that order of precedence, into `RunSpec`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from avlm.config import environment
from avlm.config.keys import as_key, explain_unknown
from avlm.config.layers import DEFAULT, Override, build_config
from avlm.config.parts import DEFAULT_OUTPUT_DIR
from avlm.config.spec import KEYS, RUN_INFO, AnySpec, ModelSpec, RunSpec
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import collect_warnings, warn
from avlm.errors import RefusedError

CHECKOUT_ROOT = Path(__file__).resolve().parents[2]
_LIMITS = {"max_video_frames": "0 is no limit", "max_new_tokens": "give a number"}
_INPUT_PATHS = ("data_path", "video_root", "model_path", "adapter_path", "shown_like", "hf_model_path")
_NEW_DEFAULTS = ("video_fps", "max_video_frames", "resize", "vision_projector_activation")


def resolve_spec(config: str | os.PathLike[str] | None, overrides: Sequence[Override] = ()) -> RunSpec:
    return resolve(RunSpec, config, overrides)


def resolve(kind: type[AnySpec], config: str | os.PathLike[str] | None, overrides: Sequence[Override]) -> AnySpec:
    """A file or variable may hold any key of a run. Those that this kind of spec lacks are left out."""
    with collect_warnings() as warnings:
        spec = _resolve(kind, config or environment.variables.get("INFERENCE_CONFIG"), overrides)
    return spec.model_copy(update={"warnings": warnings})


def _resolve(kind: type[AnySpec], config: str | os.PathLike[str] | None, overrides: Sequence[Override]) -> AnySpec:
    environment.mention_bootstrap_variables()
    written = read_yaml_mapping(path := locate(config)) if config else {}
    in_file = [Override(as_key(key), value, str(path)) for key, value in written.items()]
    variables = [Override(name.lower(), value, f"${name}") for name, value in environment.setting_variables().items()]
    overrides = [Override(as_key(key), value, source) for key, value, source in overrides]
    if unknown := _unknown_keys(overrides):
        raise RefusedError("\n".join(unknown))

    problems = [*_unknown_keys(in_file), *_repeated_keys(in_file), *_repeated_keys(overrides)]
    known = [layer for layer in (*in_file, *variables, *overrides) if layer.key in KEYS]
    layers = [_as_meant(layer) for layer in known if layer.value is not None and _word(layer.value) not in ("", "null")]
    try:
        spec = build_config(layers, lambda values, sources: kind.from_keys(_absolute(values), sources), _ask_for)
    except RefusedError as error:  # a misspelt key is the likely cause of a missing one
        raise RefusedError("\n".join([*problems, str(error)])) from None
    if isinstance(spec, RunSpec) and spec.output.resume:
        spec = cast(AnySpec, continue_format_1(spec))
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


def _unknown_keys(layers: Sequence[Override]) -> list[str]:
    unknown = (layer for layer in layers if layer.key not in KEYS)
    return [f"{key} (from {source}) is not a setting; {explain_unknown(key)}" for key, _, source in unknown]


def _repeated_keys(layers: Sequence[Override]) -> list[str]:
    first: dict[str, Override] = {}
    problems = []
    for layer in layers:
        if (earlier := first.setdefault(layer.key, layer)).value != layer.value:
            both = " and ".join(f"as {value} (from {source})" for _, value, source in (earlier, layer))
            problems.append(f"{layer.key} is given twice, {both}; a run takes one")
    return problems


def _word(value: object) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def _as_meant(layer: Override) -> Override:
    """Unlike `null`, `none` takes back what a lower layer set."""
    key, word, source = layer.key, _word(layer.value), layer.source
    if (key, word) == ("adapter_path", "none"):  # remembered, as it says that an adapter nearby is not wanted
        return layer._replace(value=None)
    if word == "none" and key in _LIMITS:
        raise RefusedError(f"{key} is none (from {source}), which could mean no limit or the default; {_LIMITS[key]}")
    if (word == "none" and key != "inference_name") or (key, word) == ("max_inference_samples", "all"):
        return layer._replace(value=DEFAULT)
    return layer


def _absolute(values: dict[str, Any]) -> dict[str, Any]:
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


def _ask_for(key: str) -> str | None:
    if key == "video_root":  # it follows data_path
        return None
    return f"{key} is not set; put it in the file given by --config, or pass --{key.replace('_', '-')}"


def _check_combination(spec: ModelSpec) -> None:
    if spec.weights.trust_remote_code and spec.execution.engine != "plain":
        raise RefusedError(f"{spec.cite('trust_remote_code')} needs engine: plain")
    if spec.execution.batch_size and spec.execution.engine != "fast":
        warn(f"{spec.cite('batch_size')} has no effect: engine {spec.execution.engine} answers one row at a time")
    if isinstance(spec, RunSpec) and spec.data.max_inference_samples_seed >= 0 and not spec.data.max_inference_samples:
        warn(f"{spec.cite('max_inference_samples_seed')} has no effect without max_inference_samples")


def continue_format_1(spec: RunSpec) -> RunSpec:
    """If the folder's run began in format 1, before training's choices were the defaults, fills in what it recorded."""
    recorded = _recorded_settings(spec)
    if recorded is None:
        return spec.with_format_1(False)
    for key in _NEW_DEFAULTS:
        if key in recorded and not spec.is_set(key):
            spec = spec.with_value(key, recorded[key], str(spec.run_dir / RUN_INFO))
    return spec.with_format_1(True)


def _recorded_settings(spec: RunSpec) -> dict[str, Any] | None:
    try:
        info = json.loads((spec.run_dir / RUN_INFO).read_bytes())
        return dict(info["settings"]) if info.get("begun_in_format", 1) == 1 else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # no run, or one that a resume will refuse
        return None
