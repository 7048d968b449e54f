"""The settings that differ between runs though they aren't what is being compared."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from avlm.checkpoints.steps import step_folder
from avlm.config.part import on_resume, spell_value
from avlm.config.spec import SETTINGS
from avlm.evals.comparison.runs import Run
from avlm.evals.comparison.sets import EvalSet
from avlm.runs.sweep import Cell

_MODEL_AND_DATA = ("model_name", "model_path", "adapter_path", "hf_model_path", "data_path")
# Settings, by the name of their files' fingerprint.
FINGERPRINTED = {"weights": "model_path", "adapter": "adapter_path", "data": "data_path"}
Differences = dict[str, dict[str, list[Run]]]  # the runs, by setting and value


def compared_keys(cells: Iterable[Cell | None]) -> list[str]:
    """Those that a sweep varies. Loose runs declare none, and are taken to compare models on eval sets."""
    keys = (key for cell in cells for key in (cell.values if cell else _MODEL_AND_DATA))
    return list(dict.fromkeys(keys))


def answer_settings(run: Run) -> dict[str, str]:
    """Whatever decides a run's answers, as far as it was recorded."""
    if not run.info:
        return {}
    # A run from before a setting existed behaved as its default does.
    values = {
        key: run.settings.get(key, None if field.is_required() else field.default)
        for key, field in SETTINGS.items()
        if on_resume(field) == "fixed" or key in _MODEL_AND_DATA
    }
    return {key: spell_value(value) for key, value in (values | {"dtype": run.info.dtype}).items()}


def why_another_run(run: Run, cell: Cell) -> str | None:
    """A cell's folder can be written by a run of its own. Paths count by their names, as the files may have moved."""
    for key, wanted in cell.values.items() if run.info else ():
        found = spell_value(run.settings.get(key))
        names = {step_folder(value.removesuffix(".0")).name for value in (wanted, found)}
        if len(names) > 1 and (wanted != "none" or key == "adapter_path"):  # else `none` stands for some default
            return f"its folder holds another run, whose {key} is {found}"
    return None


def unvaried_differences(runs: Sequence[Run], sets: Sequence[EvalSet], compared: Sequence[str]) -> Differences:
    found: Differences = {}
    for run in runs:
        values = answer_settings(run)
        for name, key in FINGERPRINTED.items():
            if run.info and key not in compared and (digest := run.info.fingerprints.get(name)):
                values[f"the content of {key}"] = digest[:12]
        for key in values.keys() - compared:
            found.setdefault(key, {}).setdefault(values[key], []).append(run)
    if not any(map(_looks_at_other_clips, sets)):
        found.pop("video_root", None)
    return {key: by_value for key, by_value in sorted(found.items()) if len(by_value) > 1}


def _looks_at_other_clips(eval_set: EvalSet) -> bool:
    """Another set has its own clips, and unless it is set, video_root follows the data file."""
    places = [(run.settings.get("video_root"), run.settings.get("data_path")) for run in eval_set.runs if run.info]
    follows = all(root == str(Path(str(data)).parent) for root, data in places)
    return len({root for root, _ in places}) > 1 and not follows
