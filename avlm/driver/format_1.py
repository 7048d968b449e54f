"""Counts the rows that a run of format 1 has finished, and that would be asked or graded otherwise today."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from avlm.config.spec import RunSpec
from avlm.console import warn
from avlm.data.dataset import Dataset
from avlm.data.rows import Row
from avlm.errors import count
from avlm.media.clip import MediaOptions
from avlm.media.format_1 import was_shown_otherwise
from avlm.media.pool import map_clips
from avlm.runs.journal import JournalIndex
from avlm.runs.records import SUCCESS

_PLACEHOLDER = "<[^<>]+>"  # whichever the model has


def warn_of_finished_rows(spec: RunSpec, run_dir: Path, dataset: Dataset) -> None:
    """The rows stay as they are. The warnings are stored, so this is done once, as the folder leaves format 1."""
    finished, heard, other_prompts, other_truths = set(), False, set(), 0
    for record in map(json.loads, JournalIndex(run_dir, len(dataset)).lines()):
        if record["inference_status"] != SUCCESS:
            continue
        row = dataset.row(record["index"])
        finished.add(row.index)
        heard |= record["used_audio"]
        if row.problem or row.passed_over or not _was_asked_as(row, record):
            other_prompts.add(row.index)
        if not row.problem and row.ground_truth != record["ground_truth"]:
            other_truths += 1
    other_prompts |= _rows_with_other_media(spec, dataset, finished - other_prompts, heard)
    mend = "from before it was resumed. They stay as they are; run without resume to ask them again"
    if other_prompts:
        rows = count(len(other_prompts), "row")
        warn(f"today's prompt would differ, or be refused, in {rows} that this run has {mend}", affects_scores=True)
    left = (dataset.row(index) for index in range(len(dataset)) if index not in finished)
    if causes := Counter(row.passed_over for row in left if row.passed_over):
        rows, cause = count(causes.total(), "more row"), causes.most_common(1)[0][0]
        warn(f"this run asks {rows} as it began to, though a new one would not: {cause}", affects_scores=True)
    if other_truths:
        rows = count(other_truths, "row")
        warn(f"today's ground truth would differ in {rows} that this run has {mend}", affects_scores=True)


def _was_asked_as(row: Row, record: dict[str, Any]) -> bool:
    media = re.compile(rf"{_PLACEHOLDER}\n?{_PLACEHOLDER}\n?" if record["used_audio"] else _PLACEHOLDER)
    if len(row.turns) != len(record["conversations"]):
        return False
    for turn, message in zip(row.turns, record["conversations"], strict=True):
        found = media.match(message["content"]) if turn.has_clip else None
        if turn.content([found[0]] if found else []) != message["content"]:
            return False
    return True


def _rows_with_other_media(spec: RunSpec, dataset: Dataset, rows: set[int], heard: bool) -> set[int]:
    clips = [clip for clip in dataset.clips if not rows.isdisjoint(clip.indices)]
    options = MediaOptions.of(spec.view, spec.view.audio_sampling_rate if heard else None)
    limits = spec.execution.decode_workers, spec.execution.decode_timeout_seconds
    verdicts = map_clips(
        "comparing", lambda pool, clip: pool.call(was_shown_otherwise, str(clip.path), options), clips, *limits
    )
    # Of a clip that has gone since, nothing can be said.
    changed = (clip for clip, verdict in zip(clips, verdicts, strict=True) if verdict is True)
    return {index for clip in changed for index in clip.indices} & rows
