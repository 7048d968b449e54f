"""What differs between asking for verdicts and asking for a summary. The client and the ledger serve both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.verdict import Failure, Verdict, read_verdict


class _HasText(Protocol):
    @property
    def reply(self) -> str: ...


Reply = TypeVar("Reply", bound=_HasText)


@dataclass(frozen=True)
class Task(Generic[Reply]):
    """A kind of request to the judge."""

    config: JudgeConfig
    read: Callable[[str], Reply | Failure]
    ledger: str  # the file that keeps the replies
    timeout_key: str  # the setting that limits one request
    token_limit: str  # what to raise if a reply is cut off
    action: str  # this and `unit` are the progress bar's words
    unit: str


def judging_task(config: JudgeConfig) -> Task[Verdict]:
    return Task(
        config,
        read_verdict,
        ledger="llm_judge/verdicts.jsonl",
        timeout_key="request_timeout_seconds",
        token_limit=config.token_limit_key,
        action="judging",
        unit="answers",
    )
