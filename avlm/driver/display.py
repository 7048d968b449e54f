"""What a run prints: its settings and their sources, notable rows, and the closing summary."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from avlm.config.part import spell_value
from avlm.config.spec import KEYS, TRAINED_KEYS, RunSpec
from avlm.console import say
from avlm.data.dataset import Dataset
from avlm.driver.inputs import Inputs
from avlm.errors import by_cause
from avlm.families.sources import ModelSources
from avlm.runs.job import JobSpec
from avlm.runs.summary import Summary

_ALWAYS_SHOWN = (
    "model_name", "model_path", "adapter_path", "data_path", "video_root", "video_fps", "max_video_frames", "resize",
    "preprocessing", "include_audio", "max_new_tokens",
)  # fmt: skip
ANSWERS_SHOWN = 16  # all of a smoke test's
FAILURES_SHOWN = 20
_LABEL_WIDTH = 24


def show_settings(job: JobSpec) -> None:
    spec, sweep, left_out = job.common, job.sweep, set(TRAINED_KEYS)
    if sweep:
        spec = spec.with_value("inference_name", job.name)
        left_out = {key for key in KEYS if any(run.source(key) != spec.source(key) for run in job.runs)}
        left_out |= {*sweep.varied, *(key for key in (*TRAINED_KEYS, "video_root") if not spec.is_set(key))}
    _show_keys(spec, [key for key in KEYS if key not in left_out])
    if sweep:
        labels = {key: dict.fromkeys(cell.labels[key] for cell in sweep.cells) for key in sweep.varied}
        show_details({key: f"varies: {', '.join(values)}" for key, values in labels.items()})


def show_cells(job: JobSpec, opened: Mapping[int, Inputs]) -> None:
    """A line each, with the settings that training may have decided."""
    say("")
    width = max(map(len, job.cell_names))
    for number, inputs in sorted(opened.items()):
        facts = [f"{key} {spell_value(inputs.spec.value(key))}" for key in TRAINED_KEYS if inputs.spec.is_set(key)]
        rows = [f"{len(inputs.dataset):,} rows on {len(inputs.dataset.clips):,} clips"] if inputs.dataset else []
        say(f"{job.cell_names[number]:<{width}}  {', '.join([*rows, *facts])}")
    show_details({"output": job.folder})


def _show_keys(spec: RunSpec, keys: Iterable[str]) -> None:
    for key in keys:
        if key in _ALWAYS_SHOWN or spec.is_set(key):
            text, source = spell_value(spec.value(key)), spec.source(key)
            say(f"{key:<{_LABEL_WIDTH}} {text}  [{source}]", style="bold yellow" if source.startswith("$") else None)


def show_details(details: Mapping[str, object]) -> None:
    for label, value in details.items():
        say(f"{label:<{_LABEL_WIDTH}} {value}")


def show_inputs(spec: RunSpec, sources: ModelSources, dataset: Dataset) -> None:
    _show_keys(spec, TRAINED_KEYS)
    say("")
    checkpoint = sources.checkpoint
    kind = "" if not checkpoint.is_sft else " (SFT)" if checkpoint.is_consolidated else " (SFT, in ranks' shards)"
    details = {"weights": f"{checkpoint.folder if checkpoint.is_consolidated else checkpoint.folder.parent}{kind}"}
    if sources.adapter:
        details["adapter folder"] = str(sources.adapter)
    if spec.weights.hf_model_path:
        details["hf_model_path"] = str(sources.fallback or "not needed: the checkpoint is complete")
    selected = f" of {dataset.rows_in_file:,}" if len(dataset) < dataset.rows_in_file else ""
    details["rows"] = f"{len(dataset):,}{selected}, on {len(dataset.clips):,} clips"
    show_details(details | {"output": spec.run_dir})


class RowLog:
    """The log of the first answers and the first failures, each cause once."""

    def __init__(self) -> None:
        self._answers = 0
        self._causes: set[str] = set()

    def show(self, record: Mapping[str, Any], rows: int) -> None:
        label = f"[{record['index'] + 1}/{rows}] {'(no id)' if record['id'] is None else record['id']}"
        if record["error"] is None:
            self._answers += 1
            if self._answers <= ANSWERS_SHOWN:
                text = " ".join(record["prediction"].split())
                say(f"{label}: {text if len(text) <= 80 else text[:80] + '...'}")
        elif record["error"] not in self._causes and len(self._causes) < FAILURES_SHOWN:
            self._causes.add(record["error"])
            say(f"{label} failed: {record['error']}", style="red")


def show_summary(summary: Summary) -> None:
    say("")
    details = {
        "rows": f"{summary.rows:,}: {summary.answered:,} answered, {summary.failed:,} failed",
        "cut at max_new_tokens": f"{summary.truncated:,}",
        "rows a second": f"{summary.rows_per_second:,.2f}",
        "seconds": ", ".join(f"{phase.replace('_', ' ')} {seconds:.1f}" for phase, seconds in summary.seconds.items()),
    }
    if summary.cells or summary.failed_cells:
        details = {"cells": f"{len(summary.cells):,} finished, {len(summary.failed_cells):,} failed"} | details
        details["to compare them"] = f"avlm compare {shlex.quote(str(summary.predictions))}"
    else:
        details["predictions"] = str(summary.predictions)
    show_details(details)
    if summary.failed_cells:
        say(f"{by_cause(summary.failed_cells)}\nMend that and run again with --resume.", style="red")
    if summary.failed:
        say("Each failed row's `error` gives its cause. Mend that and run again with --resume.", style="red")
