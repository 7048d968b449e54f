"""Merges the environment, launch_local.yaml and defaults, in that order of precedence, into `Launch`."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from avlm.config.launch import FIELDS, Backend, Launch, key_of
from avlm.config.resolve import locate, suggest
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import say, warn
from avlm.errors import RefusedError, broken_rule

_BACKENDS: dict[str, Backend] = {"automodel": "automodel", "megatron-bridge": "megatron_bridge"}  # by folder
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\{{({_NAME})\}}")
_BOOLEANS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
_PLACEHOLDER = "/path/to/"


def resolve_launch(backend: str | None = None, cluster_params: str | None = None) -> Launch:
    """Also exports the file's other keys, so that INFERENCE_CONFIG and the like may be set there."""
    folder = _backend_folder(backend)
    usual = locate(f"avlm/inference/{folder}/slurm/launch_local.yaml")
    named = cluster_params or os.environ.get("CLUSTER_PARAMS")
    path = locate(named) if named else usual if usual.exists() else None

    given = {key: os.environ[key] for key in FIELDS if os.environ.get(key, "").strip()}
    if "SLURM_JOB_ID" in os.environ:  # these two then describe the job that we are in
        given = {key: value for key, value in given.items() if key not in ("MASTER_ADDR", "MASTER_PORT")}
    values: dict[str, Any] = {FIELDS[key]: value for key, value in given.items()}
    sources = {FIELDS[key]: f"${key}" for key in given}
    exported = {}
    for key, value in _read(path, given).items() if path else ():
        if key not in FIELDS:
            exported[key] = os.environ[key] = _as_text(value)
        elif value not in ("", given.get(key)):
            values[FIELDS[key]], sources[FIELDS[key]] = value, str(path)

    for field, value in values.items():
        if _as_text(value).startswith(_PLACEHOLDER):
            raise RefusedError(f"{key_of(field)} (from {sources[field]}) is still the template's placeholder")
    if "cache_dir" not in values:
        mend = f"set it in {path}" if path else f"copy launch.yaml to {usual} and edit it, or set CLUSTER_PARAMS"
        raise RefusedError(f"CACHE_DIR is not set; {mend}")
    try:
        return Launch(**values, backend=_BACKENDS[folder], file=path, exported=exported, sources=sources)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            field = str(problem["loc"][0])
            rule = broken_rule(problem["msg"]).removeprefix("String ")
            problems.append(f"{key_of(field)} is {problem['input']!r} (from {sources[field]}), but {rule}")
        raise RefusedError("\n".join(problems)) from None


def _backend_folder(backend: str | None) -> str:
    name = backend or os.environ.get("AVLM_INFERENCE_BACKEND") or "automodel"
    if (folder := name.replace("_", "-")) not in _BACKENDS:
        raise RefusedError(f"{name} is not a backend; use {' or '.join(_BACKENDS)}")
    return folder


def _read(path: Path, given: dict[str, str]) -> dict[str, str | list[str]]:
    """The file's keys, with the environment's value where that wins. ${NAME} may refer to a key above."""
    known = dict(os.environ)
    values: dict[str, str | list[str]] = {}
    for key, written in read_yaml_mapping(path).items():
        if written is None or key.startswith("_"):
            continue
        _check_key(key, path)
        items = written if isinstance(written, list) else [written]
        if not all(isinstance(item, str) for item in items):
            raise RefusedError(f"{path}: {key} should be a value or a list of values")
        inherited = given.get(key) if key in FIELDS else os.environ.get(key)
        extends_it = f"${{{key}}}" in str(written)
        if inherited and not extends_it and _may_override(key):
            if key not in FIELDS and inherited != written:
                say(f"note: {key} is set in the environment, which beats {path}")
            values[key] = inherited
        elif isinstance(written, list):
            values[key] = [_expand(item, known, f"{path}: {key}") for item in written]
        else:
            text = written if key in FIELDS else _BOOLEANS.get(written.lower(), written)
            values[key] = _expand(text, known, f"{path}: {key}")
        known[key] = _as_text(values[key])
    return values


def _check_key(key: str, path: Path) -> None:
    meant = None if key in FIELDS else suggest(key, FIELDS)
    if meant and meant.lower() == key.lower().replace("-", "_"):
        raise RefusedError(f"{path}: {key} is not a launch key; did you mean {meant}?")
    if not re.fullmatch(_NAME, key):
        raise RefusedError(f"{path}: {key} can't be the name of an environment variable")
    if meant:
        warn(f"{path}: {key} is only exported to the job; did you mean {meant}?")


def _may_override(key: str) -> bool:
    listed = os.environ.get("AVLM_INFERENCE_EXPLICIT_ENV_KEYS")
    return listed is None or key in listed.split()


def _expand(text: str, known: dict[str, str], cited: str) -> str:
    if unset := [name for name in _REFERENCE.findall(text) if name not in known]:
        raise RefusedError(f"{cited} refers to ${{{unset[0]}}}, which is not set")
    return _REFERENCE.sub(lambda match: known[match[1]], text)


def _as_text(value: str | list[str]) -> str:
    return value if isinstance(value, str) else " ".join(value)
