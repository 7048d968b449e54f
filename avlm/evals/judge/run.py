"""Judges a folder: asks for the missing verdicts, writes both files and prints the scores."""

from collections import Counter
from pathlib import Path
from typing import Any

from avlm.console import say, warn
from avlm.errors import StoppedError
from avlm.evals import figures
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.ledger import Ledger, request_key
from avlm.evals.judge.prompt import Prompt
from avlm.evals.judge.results import DETAILS, SUMMARY, detail, summarise
from avlm.evals.judge.saved import is_ours
from avlm.evals.judge.session import Session
from avlm.evals.judge.verdict import Cause, Failure, Judged, failure_without_asking
from avlm.evals.outputs import write_json
from avlm.evals.predictions import OPEN_ENDED, Predictions
from avlm.evals.tables import print_table
from avlm.runs.folder import set_aside

_NOT_ASKED = Failure(Cause.ENDPOINT, "not asked, because the judge stopped early")
_GOES_ON = "The verdicts so far are saved, and the same command asks only for the rest."
_CAUSES_SHOWN = 5


def judge_folder(folder: Path, config: JudgeConfig, api_key: str) -> int:
    """Returns the number of rows that the judge failed on."""
    predictions, prompt = Predictions.read(folder), Prompt(config)
    open_ended = predictions.of_kind(OPEN_ENDED)
    rows = open_ended[: config.max_llm_judge_samples]
    requests = {place: prompt.request(row) for place, row in enumerate(rows) if not failure_without_asking(row)}
    keys = {place: request_key(config.base_url, request) for place, request in requests.items()}
    session = Session({keys[place]: request for place, request in requests.items()}, Ledger(folder))
    say(
        f"{config.model} at {config.base_url} judges {len(rows):,} of {len(open_ended):,} open-ended rows: "
        f"{len(set(keys.values())) - session.reused:,} verdicts to ask for, {session.reused:,} saved earlier"
    )
    try:
        session.ask_for_the_rest(config, api_key)
    except KeyboardInterrupt:
        raise StoppedError(f"interrupted. {_GOES_ON}") from None

    results = {place: session.results.get(key, _NOT_ASKED) for place, key in keys.items()}
    judged = [Judged(row, failure_without_asking(row) or results[place]) for place, row in enumerate(rows)]
    failures = Counter(result.message for result in results.values() if isinstance(result, Failure))
    if session.has_verdicts or not session.stop_reason:
        _publish(predictions, judged, config, prompt)
    for message, count in failures.most_common(_CAUSES_SHOWN):
        say(f"no verdict for {count:,} of the rows: {message}", style="red")
    if session.stop_reason:
        raise StoppedError(f"stopped early: {session.stop_reason}. {_GOES_ON}")
    if failures:
        say(_GOES_ON)
    return failures.total()


def _keep_the_earlier_tools_verdicts(folder: Path) -> None:
    """They were paid for, and no ledger has them."""
    if (folder / DETAILS).exists() and not is_ours(folder / DETAILS):
        say(f"earlier verdicts were moved to {set_aside(folder, sorted(folder.glob('llm_judge/llm_judge_*')))}")


def _publish(predictions: Predictions, judged: list[Judged], config: JudgeConfig, prompt: Prompt) -> None:
    details, summary = detail(predictions, judged, config, prompt), summarise(judged)
    about = {key: details["metadata"][key] for key in ("model_used", "max_llm_judge_samples", "prompt", "predictions")}
    _keep_the_earlier_tools_verdicts(predictions.folder)
    paths = [write_json(predictions, DETAILS, details), write_json(predictions, SUMMARY, summary | about)]
    if judged:
        classes = [_line(f"  {name}", tally) for name, tally in summary["per_class"].items()]
        print_table(
            ["open-ended", "rows", "mean", "95% interval", "unanswered", "mean with those as 1", "not judged"],
            [[_line("all (partial)" if predictions.is_partial else "all", summary)], [["class"], *classes]],
        )
    for caveat in predictions.caveats():
        warn(caveat)
    say(f"verdicts: {paths[0]}\nscores: {paths[1]}")


def _line(name: str, tally: dict[str, Any]) -> list[str]:
    scored, unanswered = tally["num_success"], tally["num_unanswered"]
    return [
        name,
        f"{tally['total_judged']:,}",
        figures.score(tally["mean_score"]) if scored else figures.ABSENT,
        figures.span(tally["ci95"], figures.score),
        f"{unanswered:,}",
        figures.score(tally["mean_score_with_unanswered"]) if scored + unanswered else figures.ABSENT,
        f"{tally['num_failed'] - unanswered:,}",
    ]
