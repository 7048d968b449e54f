"""Summarises a folder's verdicts: asks for the findings, and writes the page."""

from functools import partial
from pathlib import Path

from avlm.console import say, warn
from avlm.errors import StoppedError, count
from avlm.evals.cells import for_each_run
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.endpoint import NotServedError
from avlm.evals.judge.outdated import digest_of, retire_outdated_page
from avlm.evals.judge.results import DETAILS, PAGE
from avlm.evals.judge.run import JudgeStoppedError
from avlm.evals.judge.summary.account import Account
from avlm.evals.judge.summary.findings import reference
from avlm.evals.judge.summary.page import render_page
from avlm.evals.judge.verdict import Verdict
from avlm.evals.judge.verdict_file import VerdictFile


def summarize_folder(folder: Path, config: JudgeConfig, api_key: str) -> None:
    """Summarises a run, or each cell of a sweep."""
    summarize = partial(_summarize_run, config=config, api_key=api_key, shared_replies={})
    for_each_run(folder, summarize, fatal=(JudgeStoppedError, NotServedError))


def _summarize_run(folder: Path, config: JudgeConfig, api_key: str, shared_replies: dict[str, str]) -> None:
    verdicts = VerdictFile.read(folder)
    retire_outdated_page(folder, verdicts.path_of(PAGE), verdicts.digest)
    rows = {reference(number): judged for number, judged in enumerate(verdicts.judged, start=1)}
    findings, notes = None, []
    if any(isinstance(result, Verdict) for _, result in rows.values()):
        account = Account(folder, config, api_key, shared_replies)
        findings = account.find(rows)
        if dropped := account.dropped_citations:
            notes.append(f"dropped {count(dropped, 'citation')} of rows that the model wasn't shown")
    elif verdicts.results["num_success"]:
        notes.append("the verdicts' file lists no scores, so there are no findings; see stats_only and result_fields")
    else:
        notes.append("no row has a verdict, so there are no findings")

    source = verdicts.path_of(DETAILS)
    if not source.exists() or digest_of(source) != verdicts.digest:
        raise StoppedError(f"{source} changed meanwhile, so no summary was written; run this again")
    path = verdicts.write(PAGE, render_page(verdicts, rows, findings, notes, config.model))
    for note in notes:
        warn(note)
    say(f"summary: {path}")
