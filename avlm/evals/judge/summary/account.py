"""Asks the judge about each chunk of rows, and has it merge what it found until one report is left."""

from pathlib import Path
from typing import Any

from avlm.console import say
from avlm.errors import RunError, StoppedError
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.ledger import Ledger, request_key
from avlm.evals.judge.prompt import chat_request
from avlm.evals.judge.round import Round
from avlm.evals.judge.run import JudgeStoppedError
from avlm.evals.judge.summary.chunks import as_message, pack
from avlm.evals.judge.summary.findings import REPORT_SCHEMA, Finding, Report, read_report
from avlm.evals.judge.task import Task
from avlm.evals.judge.verdict import Failure, Judged, Verdict

MIN_TOKEN_LIMIT = 4000  # a limit that suits one verdict would cut a report off
_PROMPT = Path(__file__).with_name("prompt.txt")
_GOES_ON = "The replies so far are saved, and the same command asks only for the rest."


class Account:
    """The judge's findings on one run."""

    def __init__(self, folder: Path, config: JudgeConfig, api_key: str, shared_replies: dict[str, str]) -> None:
        self._task, self._api_key = _summary_task(config), api_key
        self._folder, self._shared_replies = folder, shared_replies
        self.dropped_citations = 0

    def find(self, rows: dict[str, Judged]) -> list[Finding]:
        """`rows` are by their references."""
        max_chars = self._task.config.summary_chunk_max_chars
        described = [_describe(name, judged) for name, judged in rows.items()]
        chunks = pack(sorted(described, key=lambda row: (row["class"], row.get("score", 0))), max_chars)
        reports = self._reports_on("rows", chunks, [{row["row"] for row in chunk} for chunk in chunks])
        while len(reports) > 1:
            # Two fit any chunk, so each round leaves fewer.
            chunks = pack(([finding.model_dump() for finding in report] for report in reports), max_chars, at_least=2)
            left_over = [reports[-1]] if len(chunks[-1]) == 1 else []
            chunks = chunks[: len(chunks) - len(left_over)]
            shown = [{row for report in chunk for finding in report for row in finding["rows"]} for chunk in chunks]
            reports = self._reports_on("reports", chunks, shown) + left_over
        return reports[0] if reports else []

    def _reports_on(self, key: str, chunks: list[list[Any]], shown: list[set[str]]) -> list[list[Finding]]:
        """Those that have findings. `shown` has each chunk's references."""
        reports = self._ask([as_message(key, chunk) for chunk in chunks])
        return [
            [self._citing_only(known, finding) for finding in report.findings]
            for report, known in zip(reports, shown, strict=True)
            if report.findings
        ]

    def _citing_only(self, known: set[str], finding: Finding) -> Finding:
        self.dropped_citations += len(set(finding.rows) - known)
        return finding.model_copy(update={"rows": [row for row in dict.fromkeys(finding.rows) if row in known]})

    def _ask(self, messages: list[str]) -> list[Report]:
        config, system = self._task.config, _PROMPT.read_text(encoding="utf-8")
        requests = [chat_request(config, system, message, "findings", REPORT_SCHEMA) for message in messages]
        keys = [request_key(config.base_url, request) for request in requests]
        by_key = dict(zip(keys, requests, strict=True))
        asking = Round(by_key, Ledger(self._folder, self._task, self._shared_replies))
        say(
            f"{config.model} at {config.address.shown} summarises: "
            f"{len(by_key) - asking.reused:,} parts to ask for, {asking.reused:,} saved earlier"
        )
        try:
            asking.ask_for_the_rest(self._task, self._api_key)
        except KeyboardInterrupt:
            raise JudgeStoppedError(f"interrupted. {_GOES_ON}") from None
        problem = next((f": {result.message}" for result in asking.results.values() if isinstance(result, Failure)), "")
        if asking.stop_reason:
            error = JudgeStoppedError if asking.is_endpoint_down else StoppedError
            raise error(f"the summary stopped early: {asking.stop_reason}{problem}. {_GOES_ON}")
        if problem:
            raise RunError(f"no summary was written{problem}. {_GOES_ON}")
        return [report for key in keys if isinstance(report := asking.results[key], Report)]


def _summary_task(config: JudgeConfig) -> Task[Report]:
    tokens = max(MIN_TOKEN_LIMIT, getattr(config, config.token_limit_key))
    # The time for one verdict would end a summary's first attempt.
    seconds = config.per_entry_timeout_seconds + config.max_retries * config.summary_request_timeout_seconds
    changed = {"max_workers": config.summary_max_workers, "per_entry_timeout_seconds": seconds}
    return Task(
        config.model_copy(update=changed | {config.token_limit_key: tokens}),
        read_report,
        ledger="llm_judge/summary_replies.jsonl",
        timeout_key="summary_request_timeout_seconds",
        token_limit=f"{config.token_limit_key} above {tokens}",
        action="summarising",
        unit="parts",
    )


def _describe(name: str, judged: Judged) -> dict[str, Any]:
    row, result = judged
    case = {"question": row.question, "reference": row.truth, "candidate": row.answer}
    outcome: dict[str, Any] = (
        {"score": result.score, "reasoning": result.reasoning}
        if isinstance(result, Verdict)
        else {"error": result.message}
    )
    return {"row": name, "class": row.groups["class"], **case, **outcome}
