"""Reads a chat completion. How the reply ended comes before what it says."""

import json
from collections.abc import Callable
from typing import Any

from avlm.evals.judge.task import Reply, Task
from avlm.evals.judge.verdict import Cause, Failure, looks_cut_off

_TOKEN_LIMIT = ("length", "max_tokens", "model_length")  # gateways pass on their providers' own words
_BROKEN_OFF = ("abort", "error", "cancelled", "timeout")
_COMPLETE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
_MAX_REFUSAL = 300


def read_completion(body: str, task: Task[Reply], hide_secrets: Callable[[str], str]) -> Reply | Failure:
    """Raises ValueError, LookupError, TypeError or AttributeError if `body` is something else."""
    choice = json.loads(body)["choices"][0]
    ending = str(choice.get("finish_reason")).lower()
    if ending == "content_filter":
        return Failure(Cause.REFUSED, "the endpoint's content filter stopped the reply (finish_reason content_filter)")
    message = choice["message"]
    reply = hide_secrets(_parts(message.get("content"), "text"))
    refusal = message.get("refusal") or _parts(message.get("content"), "refusal")
    if refusal or ending == "refusal":
        reason = " ".join(hide_secrets(refusal or reply).split())[:_MAX_REFUSAL]
        return Failure(Cause.REFUSED, f"the judge refused: {reason or 'it gave no reason'}", reply)
    if ending in _TOKEN_LIMIT:  # an object in it may be a draft
        cause = Cause.UNREADABLE_REPLY if reply.strip() else Cause.EMPTY_REPLY
        return Failure(cause, f"the judge's reply was cut off at the token limit, so raise {task.token_limit}", reply)
    if ending in _BROKEN_OFF or (ending not in _COMPLETE and looks_cut_off(reply)):
        problem = f"the judge's reply didn't come to its end (finish_reason {ending})"
        return Failure(Cause.UNREADABLE_REPLY, problem, reply)
    return task.read(reply)


def _parts(content: Any, kind: str) -> str:
    """Some servers send a list of parts, with the thinking in one of its own."""
    if isinstance(content, list):
        return "".join(part[kind] for part in content if part["type"] == kind)
    return content if content and kind == "text" else ""
