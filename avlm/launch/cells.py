"""From the keys that were given to a job: one run, or a cell for each combination of the varied values."""

import glob
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

from avlm.checkpoints.locate import pin_latest
from avlm.checkpoints.steps import in_training_order, why_not_ready
from avlm.config.environment import base_folder
from avlm.config.layers import Override
from avlm.config.part import spell_value
from avlm.config.resolve import INPUT_PATHS, GivenKeys, locate, make_spec, read_keys
from avlm.config.spec import RunSpec
from avlm.console import about, warn
from avlm.errors import RefusedError, list_names
from avlm.launch.cell_names import name_cells
from avlm.limits import MAX_CELLS
from avlm.runs.folder import sweep_to_resume
from avlm.runs.job import BY_THE_SWEEP, JobSpec
from avlm.runs.sweep import SweepInfo

_CHECKPOINTS = ("model_path", "adapter_path")
_MAX_MATCHES = 50 * MAX_CELLS  # some may be left out


def resolve_job(config: str | os.PathLike[str] | None, overrides: Sequence[Override]) -> JobSpec:
    return make_job(read_keys(config, overrides))


def make_job(given: GivenKeys) -> JobSpec:
    if not given.varied:
        return JobSpec.of(make_spec(RunSpec, given))
    with about("", set()):
        specs = _specs_by_values(given)
    keys, common = list(given.varied), next(iter(specs.values()))
    earlier = sweep_to_resume(common.run_dir, keys) if common.output.resume else None
    cells = name_cells([dict(zip(keys, values, strict=True)) for values in specs], earlier.cells if earlier else [])
    runs = [
        spec.with_value("inference_name", f"{spec.output.inference_name}/{cell.name}")
        for spec, cell in zip(specs.values(), cells, strict=True)
    ]
    return JobSpec(runs=_with_base_shown_alike(runs, keys), sweep=SweepInfo(varied=keys, cells=cells))


def with_latest_pinned(spec: RunSpec) -> RunSpec:
    """Training may move LATEST at any time, and all ranks and restarts must load the same step."""
    paths = {key: spec.value(key) for key in (*_CHECKPOINTS, "shown_like")}
    return spec.with_values(**{key: pin_latest(path, spec.cite(key)) for key, path in paths.items() if path})


def _specs_by_values(given: GivenKeys) -> dict[tuple[str, ...], RunSpec]:
    """Two spellings of a value make one cell, as do a step and a link to it."""
    axes = {key: [match for value in values for match in _expand(value)] for key, values in given.varied.items()}
    if (cells := math.prod(map(len, axes.values()))) > MAX_CELLS:
        sizes = " x ".join(f"{len(values):,} of {key}" for key, values in axes.items())
        raise RefusedError(f"the sweep has {cells:,} cells ({sizes}), and may have {MAX_CELLS}; vary fewer values")
    specs: dict[tuple[str, ...], RunSpec] = {}
    for choice in itertools.product(*axes.values()):
        spec = with_latest_pinned(make_spec(RunSpec, given, choice))
        specs.setdefault(tuple(_spelt(spec, key) for key in axes), spec)
    return specs


def _spelt(spec: RunSpec, key: str) -> str:
    value = spec.value(key) if spec.is_set(key) else None
    return spell_value(value).removesuffix(".0") if isinstance(value, float) else spell_value(value)


def _expand(given: Override) -> list[Override]:
    """A glob's matches. Any other value stands for itself."""
    key, pattern = given.key, str(given.value)
    if key not in INPUT_PATHS or glob.escape(pattern) == pattern or os.path.exists(locate(pattern)):  # noqa: PTH110
        return [given]
    cited = f"{key} {pattern} (from {given.source})"
    names = glob.iglob(os.path.expanduser(pattern), root_dir=base_folder(), recursive=True)  # noqa: PTH111, PTH207
    found = [base_folder() / name for name in itertools.islice(names, _MAX_MATCHES + 1)]
    if len(found) > _MAX_MATCHES:
        raise RefusedError(f"{cited} matches over {_MAX_MATCHES:,} paths, and a sweep may have {MAX_CELLS} cells")
    matches = in_training_order(path for path in found if path.is_dir() != (key == "data_path"))
    if not matches:
        kind = "file" if key == "data_path" else "folder"
        raise RefusedError(
            f"{cited} matches no {kind}" + ("" if Path(pattern).is_absolute() else f" in {base_folder()}")
        )
    if key in _CHECKPOINTS and len(matches) <= 2 * MAX_CELLS:  # more are refused without a look at each
        matches = _finished(matches, key, cited)
    return [given._replace(value=str(path)) for path in matches]


def _finished(steps: list[Path], key: str, cited: str) -> list[Path]:
    causes = why_not_ready(steps, are_adapters=key == "adapter_path")
    left_out = [f"{step} is left out: {cause}" for step, cause in causes.items()]
    if len(left_out) == len(steps):
        raise RefusedError(f"{cited} matches no finished checkpoint. {list_names(left_out, 1)}")
    for message in left_out:
        warn(message)
    ready = (step for step in steps if step not in causes)
    return list(dict.fromkeys(Path(pin_latest(str(step), cited)) for step in ready))


def _with_base_shown_alike(runs: list[RunSpec], varied: list[str]) -> list[RunSpec]:
    """Otherwise the base would get the default frames, and the adapters those of their training."""
    adapters = [run.weights.adapter_path for run in runs if run.weights.adapter_path]
    if "adapter_path" not in varied or not adapters or all(run.weights.adapter_path for run in runs):
        return runs

    def shown_alike(run: RunSpec) -> RunSpec:
        if run.weights.adapter_path:
            return run if "shown_like" in varied else run.with_value("shown_like", None, "default")
        # The last, as training deletes its oldest steps first.
        return run if run.is_set("shown_like") else run.with_value("shown_like", adapters[-1], BY_THE_SWEEP)

    return list(map(shown_alike, runs))
