"""Reads a suite's YAML into the variables of each of its pipelines."""

from pathlib import Path
from typing import Any, NamedTuple

from avlm.config.environment import explicit_names, variables
from avlm.config.launch_file import find_mistaken_keys, require_variable_name
from avlm.config.parts import DEFAULT_OUTPUT_DIR
from avlm.config.resolve import locate
from avlm.config.yaml_file import read_yaml_mapping
from avlm.console import say
from avlm.errors import RefusedError
from avlm.evals.judge.config import KEY_VARIABLE
from avlm.limits import MAX_CELLS
from avlm.workflow.settings import VARIABLES, is_explicit

_KNOWN = (*VARIABLES, KEY_VARIABLE, "CLUSTER_PARAMS", "AVLM_BASE_REPO_ROOT")
# A run's name stands for these. A variable that was exported for another command must not replace them.
_CHOOSE_THE_MODEL = ("INFERENCE_BACKEND", "INFERENCE_CONFIG", "MODEL_PATH", "ADAPTER_PATH", "INFERENCE_DIR")
Keys = dict[str, str | None]


class Suite(NamedTuple):
    """Its name, and by name, the whole environment of each run."""

    name: str
    runs: dict[str, dict[str, str]]


def read_suite() -> Suite:
    if not variables.get("SUITE_CONFIG"):
        raise RefusedError("SUITE_CONFIG is not set; copy avlm/inference/common/suites/test_inference_eval_suite.yaml")
    written = read_yaml_mapping(path := locate(variables["SUITE_CONFIG"]))
    in_file, entries = written.pop("suite_name", None), written.pop("runs", None)
    shared = _keys(written, str(path))
    name = variables["suite_name"] if is_explicit("suite_name") else in_file or variables.get("suite_name")
    name = _folder_name(name, f"{path}: suite_name")
    if not entries or not isinstance(entries, list) or len(entries) > MAX_CELLS:
        raise RefusedError(f"{path}: runs should list 1 to {MAX_CELLS} runs, each with an INFERENCE_NAME")
    if shared.get("INFERENCE_NAME") or is_explicit("INFERENCE_NAME"):
        where = path if shared.get("INFERENCE_NAME") else "the environment"
        raise RefusedError(f"INFERENCE_NAME (from {where}) would put all runs in one folder; only a run may set it")

    runs: dict[str, Keys] = {}
    for number, entry in enumerate(entries, start=1):
        own = _keys(entry, f"{path}, run {number}")
        run = _folder_name(own.get("INFERENCE_NAME"), f"{path}, run {number}: INFERENCE_NAME")
        if run in runs:
            raise RefusedError(f"{path}: runs {list(runs).index(run) + 1} and {number} are both named {run}")
        runs[run] = shared | own | {"INFERENCE_NAME": run}
    _check_overruled(list(runs.values()), path)
    outputs = str(Path(DEFAULT_OUTPUT_DIR, "suites", name))
    return Suite(name, {run: _environment(keys, outputs) for run, keys in runs.items()})


def _keys(written: Any, where: str) -> Keys:
    if not isinstance(written, dict):
        raise RefusedError(f"{where} should hold `KEY: value` lines")
    keys = {str(key): value for key, value in written.items() if not str(key).startswith("_")}
    for key, value in keys.items():
        require_variable_name(key, where)
        if not isinstance(value, str | None) or "\0" in (value or ""):
            raise RefusedError(f"{where}: {key} should be one value; write a list as words with spaces between")
    mistakes = find_mistaken_keys(keys, where, (*_KNOWN, "suite_name", "runs"), are_settings_certain=True)
    misplaced = sorted(keys.keys() & {"PIPELINE_LOG_DIR", "suite_name", "runs"})
    if mistakes := [*mistakes, *(f"{where}: {key} can't be set here; remove it" for key in misplaced)]:
        raise RefusedError("\n".join(mistakes))
    return keys


def _folder_name(name: Any, cited: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise RefusedError(f"{cited} is not set")
    if name.strip() in (".", "..") or "/" in name:
        raise RefusedError(f"{cited} is {name!r}, but should be the name of one folder")
    return name.strip()


def _check_overruled(runs: list[Keys], path: Path) -> None:
    for key in filter(is_explicit, sorted({*_CHOOSE_THE_MODEL, "DATA_PATH"}.union(*runs))):
        values = {keys.get(key) for keys in runs}
        if not (replaced := values - {variables[key], None}):
            if None in values:
                say(f"note: {key} is set in the environment, and holds for every run")
        elif key in _CHOOSE_THE_MODEL or (key == "DATA_PATH" and len(values) > 1):
            raise RefusedError(
                f"{key} is set in the environment, and would replace {min(map(str, replaced))} in {path}; unset it"
            )
        else:
            say(f"note: {key} is set in the environment, which beats {path}")


def _environment(keys: Keys, outputs: str) -> dict[str, str]:
    keys = keys | {"BASE_OUTPUT_DIR": keys.get("BASE_OUTPUT_DIR") or outputs}
    own = {key: value for key, value in keys.items() if not is_explicit(key)}
    if (listed := explicit_names()) is not None:
        own["AVLM_INFERENCE_EXPLICIT_ENV_KEYS"] = " ".join([*listed, *own])
    return {key: value for key, value in {**variables, **own}.items() if value is not None}
