"""Merges flags, environment, YAML and defaults, in that order of precedence, into `RunSpec`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from avlm.config import environment
from avlm.config.keys import as_key, explain_unknown
from avlm.config.layers import DEFAULT, Override, build_config
from avlm.config.parts import DEFAULT_OUTPUT_DIR, Output
from avlm.config.sampling_rules import require_coherent, without_switched_off
from avlm.config.spec import KEYS, RUN_INFO, AnySpec, ModelSpec, RunSpec
from avlm.config.vary import Varied, part_varied
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import RunWarning, collect_warnings, warn
from avlm.errors import RefusedError

CHECKOUT_ROOT = Path(__file__).resolve().parents[2]
_LIMITS = {"max_video_frames": "0 is no limit", "max_new_tokens": "give a number"}
INPUT_PATHS = ("data_path", "video_root", "model_path", "adapter_path", "shown_like", "hf_model_path")
_NEW_DEFAULTS = ("video_fps", "max_video_frames", "resize", "vision_projector_activation")


class GivenKeys(NamedTuple):
    """All that was given, before it is typed."""

    layers: list[Override]  # a later one wins
    varied: Varied
    problems: list[str]  # that a run from format 1 may pass over
    warnings: list[RunWarning]


def resolve_spec(config: str | os.PathLike[str] | None, overrides: Sequence[Override] = ()) -> RunSpec:
    return resolve(RunSpec, config, overrides)


def resolve(kind: type[AnySpec], config: str | os.PathLike[str] | None, overrides: Sequence[Override]) -> AnySpec:
    """A file or variable may hold any key of a run. Those that this kind of spec lacks are left out."""
    given = read_keys(config, overrides)
    for key, values in given.varied.items():
        if any(key in part.model_fields for part in kind.part_types().values()):
            raise RefusedError(
                f"{key} is varied (from {values[0].source}), but this takes one value; pass it as a flag"
            )
    return make_spec(kind, given)


def read_keys(config: str | os.PathLike[str] | None, overrides: Sequence[Override]) -> GivenKeys:
    with collect_warnings() as warnings:
        environment.mention_bootstrap_variables()
        config = config or environment.variables.get("INFERENCE_CONFIG")
        written = read_yaml_mapping(path := locate(config)) if config else {}
        in_file, varied = part_varied([Override(as_key(key), value, str(path)) for key, value in written.items()])
        exported = environment.setting_variables()
    variables = [Override(name.lower(), value, f"${name}") for name, value in exported.items()]
    flags, varied_by_flags = part_varied([Override(as_key(key), value, source) for key, value, source in overrides])
    if unknown := _unknown_keys(flags):
        raise RefusedError("\n".join(unknown))

    problems = [*_unknown_keys(in_file), *_repeated_keys(in_file), *_repeated_keys(flags)]
    in_file, variables, flags = map(_with_values, (in_file, variables, flags))
    for plain, beside in ((in_file, varied), (flags, varied_by_flags)):
        problems += [f"{key} is both set and varied (from {at}); remove one" for key, _, at in plain if key in beside]
    for key, value, source in (*variables, *flags):
        if varied.pop(key, None) and key not in varied_by_flags:
            warn(f"{key} is {value} (from {source}), so it isn't varied as {path} says")
    return GivenKeys([*in_file, *variables, *flags], varied | varied_by_flags, problems, warnings)


def make_spec(kind: type[AnySpec], given: GivenKeys, more: Sequence[Override] = ()) -> AnySpec:
    """`more` are a cell's varied keys, which beat all that was given."""
    layers = list(map(_as_meant, (*given.layers, *more)))
    with collect_warnings() as warnings:
        try:
            spec = build_config(layers, lambda values, sources: kind.from_keys(_absolute(values), sources), _ask_for)
        except RefusedError as error:  # a misspelt key is the likely cause of a missing one
            raise RefusedError("\n".join([*given.problems, str(error)])) from None
        if isinstance(spec, RunSpec) and spec.output.resume:
            spec = cast(AnySpec, continue_format_1(spec))
        if given.problems:
            spec.refuse_new_run("\n".join(given.problems))
        spec = without_switched_off(spec, [layer.key for layer in more])
        _check_combination(spec)
    return spec.model_copy(update={"warnings": [*given.warnings, *warnings]})


def resolve_run_dir() -> Path:
    """The folder that the variables and their config name. The model and data need not exist any more."""
    given = read_keys(None, [])
    if given.problems:
        raise RefusedError("\n".join(given.problems))
    layers = [_as_meant(layer) for layer in given.layers if layer.key in Output.model_fields]
    output = build_config(layers, lambda values, _: Output(**_absolute(values)), _ask_for)
    return output.base_output_dir / output.inference_name


def _with_values(layers: Sequence[Override]) -> list[Override]:
    known = [layer for layer in layers if layer.key in KEYS]
    # A list of all the defaults, as run_info.json and `avlm settings` give it, asks for no seed.
    if any(key == "temperature" and _is_blank(value) for key, value, _ in known):
        known = [
            each._replace(value="none") if (each.key, str(each.value)) == ("seed", "0") else each for each in known
        ]
    return [layer for layer in known if not _is_blank(layer.value)]


def _is_blank(value: object) -> bool:
    return value is None or _word(value) in ("", "null")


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
    if key == "top_k" and str(layer.value).strip() in ("0", "-1"):  # "off", in transformers and in vLLM
        return layer._replace(value=DEFAULT)
    return layer


def _absolute(values: dict[str, Any]) -> dict[str, Any]:
    for key in INPUT_PATHS:
        if isinstance(values.get(key), str | os.PathLike):
            path = locate(values[key])
            if key in ("data_path", "video_root") or os.path.exists(path):  # noqa: PTH110 (others may be hub ids)
                values[key] = str(path)
    if isinstance(values.get("data_path"), str):
        values.setdefault("video_root", Path(values["data_path"]).parent)
    output = values.get("base_output_dir", DEFAULT_OUTPUT_DIR)
    if isinstance(output, str | os.PathLike):
        values["base_output_dir"] = environment.under_base(output)
    return values


def _ask_for(key: str) -> str | None:
    if key == "video_root":  # it follows data_path
        return None
    return f"{key} is not set; put it in the file given by --config, or pass --{key.replace('_', '-')}"


def _check_combination(spec: ModelSpec) -> None:
    require_coherent(spec.sampling)
    if spec.weights.trust_remote_code and spec.execution.engine != "plain":
        raise RefusedError(f"{spec.cite('trust_remote_code')} needs engine: plain")
    if spec.execution.batch_size and spec.execution.engine != "fast":
        warn(f"{spec.cite('batch_size')} has no effect: engine {spec.execution.engine} answers one row at a time")
    if isinstance(spec, RunSpec) and spec.data.max_inference_samples_seed >= 0 and not spec.data.max_inference_samples:
        warn(f"{spec.cite('max_inference_samples_seed')} has no effect without max_inference_samples")
    if spec.execution.engine != "megatron":
        environment.mention_bridge_variables()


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
