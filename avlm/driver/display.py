"""What a run prints: its settings and their sources, notable rows, and the closing summary."""

from collections.abc import Iterable, Mapping
from typing import Any

from avlm.config.part import spell_value
from avlm.config.spec import KEYS, RunSpec
from avlm.console import say, warn
from avlm.data.dataset import Dataset
from avlm.families.sources import ModelSources
from avlm.runs.summary import Summary

_ALWAYS_SHOWN = (
    "model_name", "model_path", "adapter_path", "data_path", "video_root", "video_fps", "max_video_frames", "resize",
    "preprocessing", "include_audio", "max_new_tokens",
)  # fmt: skip
# Training may have recorded these, so they are shown once the checkpoint is found.
_TRAINED_KEYS = ("video_fps", "max_video_frames", "resize", "audio_scale_input", "vision_projector_activation")
ANSWERS_SHOWN = 16  # all of a smoke test's
FAILURES_SHOWN = 20
_LABEL_WIDTH = 24


def show_settings(spec: RunSpec) -> None:
    _show_keys(spec, [key for key in KEYS if key not in _TRAINED_KEYS])


def _show_keys(spec: RunSpec, keys: Iterable[str]) -> None:
    for key in keys:
        if key in _ALWAYS_SHOWN or spec.is_set(key):
            text, source = spell_value(spec.value(key)), spec.source(key)
            say(f"{key:<{_LABEL_WIDTH}} {text}  [{source}]", style="bold yellow" if source.startswith("$") else None)


def show_details(details: Mapping[str, object]) -> None:
    for label, value in details.items():
        say(f"{label:<{_LABEL_WIDTH}} {value}")


def show_inputs(spec: RunSpec, sources: ModelSources, dataset: Dataset) -> None:
    _show_keys(spec, _TRAINED_KEYS)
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
    if spec.data.text_only:
        warn(f"{spec.cite('text_only')}: every row is asked without its clip", affects_scores=True)
    elif alone := sum(not dataset.row(index).problem for index in dataset.rows_without_clip):
        warn(f"rows that name no clip are asked as text alone, and the run has {alone:,}", affects_scores=True)


class RowLog:
    """The log of the first answers and the first failures, each cause once."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._answers = 0
        self._causes: set[str] = set()

    def show(self, record: Mapping[str, Any]) -> None:
        if record["error"] is None:
            self._answers += 1
            if self._answers <= ANSWERS_SHOWN:
                text = " ".join(record["prediction"].split())
                say(f"{self._label(record)}: {text if len(text) <= 80 else text[:80] + '...'}")
        elif record["error"] not in self._causes and len(self._causes) < FAILURES_SHOWN:
            self._causes.add(record["error"])
            say(f"{self._label(record)} failed: {record['error']}", style="red")

    def _label(self, record: Mapping[str, Any]) -> str:
        return f"[{record['index'] + 1}/{self._rows}] {'(no id)' if record['id'] is None else record['id']}"


def show_summary(summary: Summary) -> None:
    say("")
    details = {
        "rows": f"{summary.rows:,}: {summary.answered:,} answered, {summary.failed:,} failed",
        "cut at max_new_tokens": f"{summary.truncated:,}",
        "rows a second": f"{summary.rows_per_second:,.2f}",
        "seconds": ", ".join(f"{phase.replace('_', ' ')} {seconds:.1f}" for phase, seconds in summary.seconds.items()),
    }
    show_details(details | {"predictions": summary.predictions})
    if summary.failed:
        say("Each failed row's `error` gives its cause. Mend that and run again with --resume.", style="red")
