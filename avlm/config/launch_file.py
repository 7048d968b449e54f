"""Merges the environment, launch_local.yaml and defaults, in that order of precedence, into `Launch`."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import Any

from avlm.config import shell_values
from avlm.config.environment import SETTING_VARIABLES, explicit_names, extended, slurm_job_id, variables
from avlm.config.keys import key_for, suggest
from avlm.config.launch import FIELDS, Backend, Launch, key_of
from avlm.config.layers import Override, build_config
from avlm.config.resolve import locate
from avlm.config.spec import KEYS
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import collect_warnings, say, warn
from avlm.errors import RefusedError

_BACKENDS: dict[str, Backend] = {"automodel": "automodel", "megatron-bridge": "megatron_bridge"}  # by folder
NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\{{({NAME})\}}")
_BOOLEANS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
_PLACEHOLDER = "/path/to/"
_LOGIN_IN_URL = re.compile(r"https?://[^/\s]+@|://[^/\s]+:[^/\s]*@(?!sha256:)")
_READ_BY_AVLM = (*FIELDS, *SETTING_VARIABLES, "INFERENCE_CONFIG")
_TYPO_LIKENESS = 0.85  # MODULEPATH and MODEL_PATH are 0.8 alike


def launch_file_of(backend: str | None = None, cluster_params: str | None = None) -> Path | None:
    """The one that is named, or else the backend's own, if that exists."""
    usual = _usual_file(_backend_folder(backend))
    if named := cluster_params or variables.get("CLUSTER_PARAMS"):
        return locate(named)
    return usual if usual.exists() else None


def resolve_launch(backend: str | None = None, cluster_params: str | None = None) -> Launch:
    """The file's other keys become `exported`, so that INFERENCE_CONFIG and the like may be set there."""
    with collect_warnings() as warnings:
        launch = _merge(backend, cluster_params)
    return launch.model_copy(update={"warnings": warnings})


def _merge(backend: str | None, cluster_params: str | None) -> Launch:
    folder, path = _backend_folder(backend), launch_file_of(backend, cluster_params)
    given = {key: variables[key] for key in FIELDS if variables.get(key, "").strip()}
    if slurm_job_id():  # these two then describe the job that we are in
        given = {key: value for key, value in given.items() if key not in ("MASTER_ADDR", "MASTER_PORT")}
    if path and "NPROC_PER_NODE" in shell_values.unchanged(shell_values.FROM_ITS_FILE):
        del given["NPROC_PER_NODE"]  # it would beat this file's GPUS_PER_NODE
    layers = [Override(FIELDS[key], value, f"${key}") for key, value in given.items()]
    exported = {}
    written = _read(path) if path else {}
    referred_to = _REFERENCE.findall(str(list(written.values())))
    mistakes = find_mistaken_keys([key for key in written if key not in referred_to], str(path))
    for key, value in _evaluate(written, given, path).items():
        if key not in FIELDS:
            exported[key] = _as_text(value)
        elif value not in ("", given.get(key)):
            layers.append(Override(FIELDS[key], value, str(path)))

    about: dict[str, Any] = {"backend": _BACKENDS[folder], "file": path, "mistaken_keys": tuple(mistakes)}
    typed = tuple(key for key, value in exported.items() if value == variables.get(key) and _beats_a_file(key))
    about |= {"exported": exported, "typed": typed}
    copy = f"copy launch.yaml to {_usual_file(folder)} and edit it, or set CLUSTER_PARAMS"
    mend = f"set it in {path}" if path else copy
    missing = "\n".join([*mistakes, f"CACHE_DIR is not set; {mend}"])  # no other key is required
    with extended(exported):  # AVLM_BASE_REPO_ROOT may be among them
        return build_config(layers, partial(_make_launch, about), lambda _: missing, spell=key_of)


def _make_launch(about: dict[str, Any], values: dict[str, Any], sources: dict[str, str]) -> Launch:
    for field, value in values.items():
        if _as_text(value).startswith(_PLACEHOLDER):
            raise RefusedError(f"{key_of(field)} (from {sources[field]}) is still the template's placeholder")
        if _LOGIN_IN_URL.search(_as_text(value)):
            raise RefusedError(
                f"{key_of(field)} (from {sources[field]}) holds a login, which others would see in command lines. "
                "Put it in ~/.netrc, PIP_EXTRA_INDEX_URL, or the container runtime's own credentials."
            )
    return Launch(**values, **about, sources=sources)


def _backend_folder(backend: str | None) -> str:
    name = backend or variables.get("INFERENCE_BACKEND") or variables.get("AVLM_INFERENCE_BACKEND") or "automodel"
    if (folder := name.strip().lower().replace("_", "-")) not in _BACKENDS:
        raise RefusedError(f"{name} is not a backend; use {' or '.join(_BACKENDS)}")
    return folder


def _usual_file(folder: str) -> Path:
    return locate(f"avlm/inference/{folder}/slurm/launch_local.yaml")


def _read(path: Path) -> dict[str, str | list[str]]:
    values = {}
    for key, written in read_yaml_mapping(path).items():
        if written is None or key.startswith("_"):
            continue
        require_variable_name(key, str(path))
        items = written if isinstance(written, list) else [written]
        if not all(isinstance(item, str) for item in items):
            raise RefusedError(f"{path}: {key} should be a value or a list of values")
        values[key] = written
    return values


def _evaluate(keys: dict[str, str | list[str]], given: dict[str, str], path: Path | None) -> dict[str, str | list[str]]:
    """The file's keys, with the environment's value where that wins. ${NAME} may refer to a key above."""
    known = dict(variables)
    values: dict[str, str | list[str]] = {}
    for key, written in keys.items():
        inherited = given.get(key) if key in FIELDS else variables.get(key)
        extends_it = f"${{{key}}}" in str(written)
        if inherited and not extends_it and _beats_a_file(key):
            if key not in FIELDS and inherited != written:
                say(f"note: {key} is set in the environment, which beats {path}")
            values[key] = inherited
        elif isinstance(written, list):
            values[key] = [_expand(item, known, f"{path}: {key}") for item in written]
        elif key == "SLURM_TIME_LIMIT" and written.isdecimal():
            values[key] = _time_limit(int(written), path)
        else:
            text = written if key in FIELDS else _BOOLEANS.get(written.lower(), written)
            values[key] = _expand(text, known, f"{path}: {key}")
        known[key] = _as_text(values[key])
    return values


def _beats_a_file(name: str) -> bool:
    """Not so a variable that is said to be inherited, or one that `avlm shell` exported."""
    listed, of_the_shell = explicit_names(), (shell_values.FROM_ITS_FILE, shell_values.ITS_DEFAULTS)
    return (listed is None or name in listed) and name not in shell_values.unchanged(*of_the_shell)


def _time_limit(number: int, path: Path | None) -> str:
    """Minutes, unless it may be what a YAML tool made of an unquoted H:MM:00, as it makes 14400 of 4:00:00."""
    if number < 3600 or number % 60:
        return str(number)
    limit = f"{number // 3600}:{number // 60 % 60:02}:00"
    warn(f"{path}: SLURM_TIME_LIMIT {number} means seconds, so '{limit}'. For minutes, write '{number // 60}:00:00'")
    return limit


def _expand(text: str, known: dict[str, str], cited: str) -> str:
    if unset := [name for name in _REFERENCE.findall(text) if name not in known]:
        raise RefusedError(f"{cited} refers to ${{{unset[0]}}}, which is not set")
    return _REFERENCE.sub(lambda match: known[match[1]], text)


def _as_text(value: str | list[str]) -> str:
    return value if isinstance(value, str) else " ".join(value)


def require_variable_name(key: str, where: str) -> None:
    """Also refuses a launch key in another case, or with dashes."""
    meant = None if key in FIELDS else suggest(key, FIELDS)
    if meant and meant.lower() == key.lower().replace("-", "_"):
        raise RefusedError(f"{where}: {key} is not a known key; did you mean {meant}?")
    if not re.fullmatch(NAME, key):
        raise RefusedError(f"{where}: {key} can't be the name of an environment variable")


def find_mistaken_keys(
    keys: Iterable[str], where: str, also_known: Iterable[str] = (), are_settings_certain: bool = False
) -> list[str]:
    """What is wrong with those keys that can only have been meant for avlm. A doubtful one just gets a warning.

    A run's setting in upper case, such as VIDEO_FPS, is doubtful unless `are_settings_certain`.
    """
    mistakes, read_by_avlm = [], (*_READ_BY_AVLM, *also_known)
    for key in keys:
        if key in read_by_avlm:
            continue
        holders = (known for known in FIELDS if re.search(rf"(^|_){key}s?($|_)", known, re.IGNORECASE))
        meant = suggest(key, read_by_avlm) or next(holders, None)  # as num_nodes holds `nodes`
        if key.lower() in KEYS and key.upper() not in SETTING_VARIABLES:
            advice = f"the setting {key.lower()} goes in the run's config"
            is_certain = are_settings_certain or key.islower()
        elif meant:
            advice, is_certain = f"did you mean {meant}?", key.islower() or _is_typo(key.upper(), meant.upper())
        elif (setting := key_for(key)) in ("model_path", "adapter_path", "data_path"):
            # A job's own code may read CHECKPOINT, but with LORA_PATH passed over, the base model would be scored.
            advice, is_certain = f"did you mean {setting.upper()}?", key.islower() or setting == "adapter_path"
        else:
            continue
        if is_certain:
            mistakes.append(f"{where}: {key} is not a known key; {advice}")
        else:  # upper case, as other programs' variables are
            warn(f"{where}: {key} is only exported to the job; {advice}", affects_scores=key.lower() in KEYS)
    return mistakes


def _is_typo(key: str, meant: str) -> bool:
    """A longer name, such as UV_CACHE_DIR or SLURM_MEM_BIND, is another program's."""
    if key != meant and (key.endswith(meant) or key.startswith(f"{meant}_")):
        return False
    return SequenceMatcher(None, key, meant).ratio() >= _TYPO_LIKENESS
