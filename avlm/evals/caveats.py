"""What a reader of any figure must know about the predictions behind it."""

from collections.abc import Iterator

from avlm.data.evaluation_type import MCQ, OPEN_ENDED
from avlm.errors import list_names
from avlm.evals.earlier_tool import doubt_about_thoughts
from avlm.evals.predictions import Predictions
from avlm.runs.records import FAILED, SUCCESS


def caveats_of(predictions: Predictions) -> list[str]:
    return [*_on_the_run(predictions), *_on_the_rows(predictions)]


def _on_the_run(predictions: Predictions) -> Iterator[str]:
    info = predictions.info
    if predictions.is_partial:
        whole = f" of {info.rows:,}" if info else ""
        yield f"the predictions are partial: {len(predictions.rows):,}{whole} rows, and no random sample of them"
    elif info and info.attempts and info.attempts[-1].outcome != "finished":
        yield "the run's last attempt hasn't finished, so its journals may hold newer answers than these"
    if not info:
        return
    if predictions.is_sample:
        of_all = f"{info.rows:,} of the file's {info.rows_in_file:,}" if info.rows_in_file else f"{info.rows:,}"
        seed = info.settings.get("max_inference_samples_seed", -1)
        which = f"the first {of_all} rows" if seed < 0 else f"{of_all} rows, drawn with seed {seed}"
        yield f"the run is a sample (max_inference_samples): {which}"
    for message in dict.fromkeys(warning.message for warning in info.warnings if warning.affects_scores):
        yield f"the run warned: {message}"


def _on_the_rows(predictions: Predictions) -> Iterator[str]:
    if others := predictions.of_no_known_kind():
        kinds = list_names([repr(kind) if kind else "missing" for kind in dict.fromkeys(row.kind for row in others)], 3)
        yield (
            f"{len(others):,} of {len(predictions.rows):,} rows are in no score, as their evaluation_type is {kinds}, "
            f"not {MCQ} or {OPEN_ENDED}: {list_names([row.label for row in others])}"
        )
    statuses = (row.record.get("inference_status") for row in predictions.rows)
    if odd := [status for status in statuses if status not in (SUCCESS, FAILED)]:
        yield f"{len(odd):,} rows count as failed: their inference_status is {odd[0]!r}, not {SUCCESS}"
    if doubt := doubt_about_thoughts(predictions.rows):
        yield doubt
