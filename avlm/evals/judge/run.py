"""Judges a folder: asks for the missing verdicts, writes both files and prints the scores."""

from collections import Counter
from functools import partial
from pathlib import Path

from avlm.console import say
from avlm.errors import RunError, StoppedError
from avlm.evals import earlier_tool
from avlm.evals.cells import for_each_run
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.endpoint import NotServedError
from avlm.evals.judge.ledger import Ledger, request_key
from avlm.evals.judge.outdated import digest_of, retire_outdated_page
from avlm.evals.judge.prompt import JudgePrompt
from avlm.evals.judge.results import DETAILS, PAGE, SUMMARY, detail, results_file, summarise
from avlm.evals.judge.round import Round
from avlm.evals.judge.table import print_scores
from avlm.evals.judge.task import judging_task
from avlm.evals.judge.verdict import Cause, Failure, Judged, failure_without_asking
from avlm.evals.outputs import json_path, write_json
from avlm.evals.predictions import Predictions
from avlm.runs.files import writing_to
from avlm.runs.folder import set_aside
from avlm.runs.records import OPEN_ENDED

_NOT_ASKED = Failure(Cause.ENDPOINT, "not asked, because the judge stopped early")
_GOES_ON = "The verdicts so far are saved, and the same command asks only for the rest."
_CAUSES_SHOWN = 5


class JudgeStoppedError(StoppedError):
    """The user or the endpoint stopped the judge, so no other run would fare better."""


def judge_folder(folder: Path, config: JudgeConfig, api_key: str, needs_a_verdict: bool = False) -> int:
    """Judges a run, or each cell of a sweep. Returns the number of rows that the judge failed on.

    With `needs_a_verdict`, a run on which it failed on every answer is an error.
    """
    judge = partial(_judge_run, config=config, api_key=api_key, needs_a_verdict=needs_a_verdict, shared_replies={})
    return sum(for_each_run(folder, judge, fatal=(JudgeStoppedError, NotServedError)))


def _judge_run(
    folder: Path, config: JudgeConfig, api_key: str, needs_a_verdict: bool, shared_replies: dict[str, str]
) -> int:
    predictions, prompt = Predictions.read(folder), JudgePrompt(config)
    open_ended = predictions.of_kind(OPEN_ENDED)
    rows = open_ended[: config.max_llm_judge_samples]
    requests = {place: prompt.request(row) for place, row in enumerate(rows) if not failure_without_asking(row)}
    keys = {place: request_key(config.base_url, request) for place, request in requests.items()}
    task = judging_task(config)
    judging = Round({keys[place]: request for place, request in requests.items()}, Ledger(folder, task, shared_replies))
    say(
        f"{config.model} at {config.address.shown} judges {len(rows):,} of {len(open_ended):,} open-ended rows: "
        f"{len(set(keys.values())) - judging.reused:,} verdicts to ask for, {judging.reused:,} saved earlier"
    )
    try:
        judging.ask_for_the_rest(task, api_key)
    except KeyboardInterrupt:
        raise JudgeStoppedError(f"interrupted. {_GOES_ON}") from None

    results = {place: judging.results.get(key, _NOT_ASKED) for place, key in keys.items()}
    judged = [Judged(row, failure_without_asking(row) or results[place]) for place, row in enumerate(rows)]
    failures = Counter(result.message for result in results.values() if isinstance(result, Failure))
    if judging.has_replies or not judging.stop_reason:
        _publish(predictions, judged, config, prompt)
    for message, count in failures.most_common(_CAUSES_SHOWN):
        say(f"no verdict for {count:,} of the rows: {message}", style="red")
    if judging.stop_reason:
        error = JudgeStoppedError if judging.is_endpoint_down else StoppedError
        raise error(f"stopped early: {judging.stop_reason}. {_GOES_ON}")
    if needs_a_verdict and failures and not judging.has_replies:
        raise RunError(f"the judge gave no verdict on any answer of {folder}: {failures.most_common(1)[0][0]}")
    if failures:
        say(_GOES_ON)
    return failures.total()


def _publish(predictions: Predictions, judged: list[Judged], config: JudgeConfig, prompt: JudgePrompt) -> None:
    summary = summarise(judged)
    details = detail(predictions, judged, summary, config, prompt)
    results = results_file(summary, details["metadata"], details["metadata"]["warnings"])
    moved_to = _keep_the_earlier_tools_verdicts(predictions.folder)
    details_path = write_json(predictions, DETAILS, details)
    retire_outdated_page(predictions.folder, json_path(predictions, PAGE), digest_of(details_path))
    results_path = write_json(predictions, SUMMARY, results)

    if moved_to:
        say(f"earlier verdicts were moved to {moved_to}")
    print_scores(results, predictions)
    say(f"verdicts: {details_path}\nscores: {results_path}")


def _keep_the_earlier_tools_verdicts(folder: Path) -> Path | None:
    """They were paid for, and no ledger has them. Returns where they went, if there were any."""
    if not (folder / DETAILS).exists() or not earlier_tool.may_have_written(folder / DETAILS):
        return None
    with writing_to(folder / "previous"):
        return set_aside(folder, sorted(folder.glob("llm_judge/llm_judge_*")))
