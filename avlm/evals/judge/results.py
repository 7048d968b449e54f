"""The content of the judge's two files."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from avlm.errors import list_names
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.prompt import JudgePrompt
from avlm.evals.judge.verdict import HIGHEST, LOWEST, Cause, Failure, Judged, Verdict, failure_without_asking
from avlm.evals.paired import Scored, estimate_score
from avlm.evals.predictions import Predictions, caveats_of
from avlm.evals.record import split_by
from avlm.runs.info import now
from avlm.runs.records import OPEN_ENDED

DETAILS = "llm_judge/llm_judge_predictions.json"
SUMMARY = "llm_judge/llm_judge_results.json"
PAGE = "llm_judge/llm_judge_summary.html"
BANDS = {"excellent_9_10": (9, 10), "good_8": (8, 8), "fair_7": (7, 7), "poor_6": (6, 6), "very_poor_1_5": (1, 5)}
_IN_STATISTICS = {
    "total_judged": "total_entries", "num_success": "successful_evaluations", "num_failed": "failed_evaluations",
}  # fmt: skip
_RECORDED_SETTINGS = {
    "max_workers", "metadata_mode", "metadata_max_chars", "metadata_compact", "api_rate_limit",
    "max_retries", "retry_delay", "stats_only", "drop_failed", "max_llm_judge_samples", "temperature",
    "reasoning_effort", "structured_output",
}  # fmt: skip


def summarise(judged: Sequence[Judged]) -> dict[str, Any]:
    return tally_verdicts(judged) | {
        "per_class": {name: tally_verdicts(part) for name, part in split_by("class", judged).items()}
    }


def scores_with_unanswered(judged: Sequence[Judged]) -> list[Scored]:
    """Giving no answer earns the lowest score. A row that the judge failed on says nothing about the model."""
    causes = {result.cause if isinstance(result, Failure) else None for _, result in judged}
    if None not in causes and causes - {Cause.NO_ANSWER, Cause.NO_TRUTH}:
        return []  # the judge failed on every answer, and the unanswered rows alone would make the mean 1
    return [
        Scored(row, result.score if isinstance(result, Verdict) else LOWEST)
        for row, result in judged
        if isinstance(result, Verdict) or result.cause == Cause.NO_ANSWER
    ]


def judging_caveats(judged: Sequence[Judged], open_ended: int) -> list[str]:
    """Which of the run's `open_ended` rows the scores leave out."""
    caveats = []
    if len(judged) < open_ended:
        caveats.append(f"only a sample was judged: the first {len(judged):,} of {open_ended:,} open-ended rows")
    failures = [(row, result.cause) for row, result in judged if isinstance(result, Failure)]
    if labels := [row.label for row, cause in failures if cause == Cause.NO_TRUTH]:
        caveats.append(f"{len(labels):,} open-ended rows have no ground_truth, and are left out: {list_names(labels)}")
    if failed := sum(not failure_without_asking(row) for row, _ in failures):
        caveats.append(f"the judge failed on {failed:,} of {len(judged):,} rows, which its scores leave out")
    return caveats


def caveats_on(predictions: Predictions, judged: Sequence[Judged]) -> list[str]:
    return [*caveats_of(predictions), *judging_caveats(judged, len(predictions.of_kind(OPEN_ENDED)))]


def results_file(tally: dict[str, Any], metadata: dict[str, Any], caveats: list[str]) -> dict[str, Any]:
    """`metadata` is that of the verdicts' file, and the earlier tool's has less."""
    about = ("model_used", "max_llm_judge_samples", "prompt", "predictions")
    return tally | {key: metadata.get(key) for key in about} | {"warnings": caveats}


def detail(
    predictions: Predictions, judged: list[Judged], summary: dict[str, Any], config: JudgeConfig, prompt: JudgePrompt
) -> dict[str, Any]:
    tally = dict(summary)  # whole, since `results` may list too little to count it again
    scores = [result.score for _, result in judged if isinstance(result, Verdict)]
    failures = [(row, result) for row, result in judged if isinstance(result, Failure)]
    causes = Counter(failure.cause for _, failure in failures)
    invalid = causes[Cause.EMPTY_REPLY] + causes[Cause.UNREADABLE_REPLY]
    listed = [item for item in judged if isinstance(item.result, Verdict) or not config.drop_failed]
    return {
        "statistics": {
            **{name: tally.pop(key) for key, name in _IN_STATISTICS.items()},
            "explicit_errors": len(failures) - invalid,
            "invalid_responses": invalid,
            "success_rate": 100 * len(scores) / max(1, len(judged)),
            "std_dev": statistics.stdev(scores) if len(scores) > 1 else 0,
            **tally,
        },
        "results": [] if config.stats_only else [_entry(item, config, prompt) for item in listed],
        "failures": [{"id": row.id, "error": failure.message} for row, failure in failures],
        "error_counts_by_category": dict(causes),
        "metadata": {
            "inference_dir": str(predictions.folder.absolute()),
            "model_used": config.model,
            "base_url": config.address.shown,
            "cut_off_replies_fail": True,
            "processing_timestamp": now().isoformat(),
            **config.model_dump(include=_RECORDED_SETTINGS),
            "dropped_failed_count": len(judged) - len(listed),
            "prompt": prompt.provenance(),
            "predictions": predictions.provenance(),
            "warnings": caveats_on(predictions, judged),
        },
    }


def tally_verdicts(judged: Sequence[Judged]) -> dict[str, Any]:
    scored = [Scored(row, result.score) for row, result in judged if isinstance(result, Verdict)]
    scores = [item.value for item in scored]
    bands = {band: sum(low <= score <= high for score in scores) for band, (low, high) in BANDS.items()}
    mean = estimate_score(scored, (LOWEST, HIGHEST))
    harsh_mean = estimate_score(scores_with_unanswered(judged), (LOWEST, HIGHEST))
    return {
        "total_judged": len(judged),
        "num_success": len(scores),
        "num_failed": len(judged) - len(scores),
        "num_unanswered": sum(isinstance(result, Failure) and result.cause == Cause.NO_ANSWER for _, result in judged),
        "mean_score_with_unanswered": harsh_mean.mean,
        "ci95_with_unanswered": harsh_mean.interval,
        "mean_score": mean.mean or 0.0,  # this and the next three are 0 for no verdicts, as the earlier tool's are
        "median_score": statistics.median(scores or [0]),
        "min_score": min(scores, default=0),
        "max_score": max(scores, default=0),
        "score_distribution": bands,
        "ci95": mean.interval,
    }


def recorded_tally(recorded: dict[str, Any]) -> dict[str, Any]:
    """What `summarise` gave, from a file's `statistics`. The figures that it lacks are None."""
    tally = {key: recorded.get(_IN_STATISTICS.get(key, key)) for key in tally_verdicts([])}
    return tally | {"per_class": recorded.get("per_class", {})}


def _entry(judged: Judged, config: JudgeConfig, prompt: JudgePrompt) -> dict[str, Any]:
    row, result = judged
    verdict = result if isinstance(result, Verdict) else Verdict(0, "", [], [], "", result.reply)
    fields = vars(verdict) | {
        "index": row.index,
        "id": row.id,
        "pred": row.record.get("prediction"),
        "gt": row.record.get("ground_truth"),
        "conversation": row.record.get("conversations"),
        "class": row.record.get("class"),
        "metadata": row.record.get("metadata"),
        "model_used": config.model,
        "metadata_mode_used": prompt.metadata_mode(row),
        "raw_response_text": verdict.reply,
    }
    entry: dict[str, Any] = {name: fields[name] for name in config.result_fields}
    return entry | {"error": result.message} if isinstance(result, Failure) else entry
