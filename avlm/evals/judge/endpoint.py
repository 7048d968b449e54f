"""Asks an OpenAI-compatible endpoint, within its rate limits and our time limits."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any, Generic

import openai
import tenacity
from aiolimiter import AsyncLimiter

from avlm.errors import RefusedError
from avlm.evals.judge.completion import read_completion
from avlm.evals.judge.config import KEY_VARIABLE
from avlm.evals.judge.task import Reply, Task
from avlm.evals.judge.verdict import Cause, Failure

MAX_UNREADABLE_REPLIES = 3  # each is paid for, and at temperature 0 the next is seldom better
MAX_BACKOFF_SECONDS = 30
_PLACEHOLDER_KEY_LENGTH = 5  # `none`, `EMPTY` and the like are no secrets, and may be words of a reply
_WORTH_RETRYING = (408, 409, 425)


class OutageError(Exception):
    """The endpoint can't be reached, or won't serve anyone for now."""

    def __init__(self, cause: Cause, message: str, wait: float = 0, is_throttled: bool = False) -> None:
        self.failure, self.wait, self.is_throttled = Failure(cause, message), wait, is_throttled


class NoQuotaError(Exception):
    """The account can't pay for more requests, which no wait will mend."""


class NotServedError(RefusedError):
    """The endpoint doesn't know the key, the URL or the model."""


class Endpoint(Generic[Reply]):
    """The client, with the pace that all of its requests share."""

    def __init__(self, task: Task[Reply], key: str) -> None:
        self._task, self.config = task, task.config
        config, address = task.config, task.config.address
        self._url = address.shown
        names = dict.fromkeys(address.secrets, "...") | {key: f"${KEY_VARIABLE}"}
        self._secrets = {secret: name for secret, name in names.items() if len(secret) > _PLACEHOLDER_KEY_LENGTH}
        # The client's own retries would hold back one request, where a rate limit is on all of them.
        self._client = openai.AsyncOpenAI(
            base_url=address.base, default_query=address.query, api_key=key, max_retries=0, timeout=None
        )
        self._pace = AsyncLimiter(1, config.api_rate_limit) if config.api_rate_limit else contextlib.nullcontext()
        self._paused_until = 0.0  # by a 429, for all requests

    async def aclose(self) -> None:
        await self._client.close()

    async def ask(self, request: dict[str, Any]) -> Reply | Failure:
        """Raises OutageError if the last attempt got no reply. Waiting for a turn costs the row none of its time."""
        seconds_left, errors = self.config.per_entry_timeout_seconds, list[Any]()

        async def attempt() -> Reply | Failure:
            nonlocal seconds_left
            await self._wait_for_a_turn()
            started = time.monotonic()
            try:
                return await self._ask_once(request, seconds_left)
            finally:
                seconds_left -= time.monotonic() - started

        def gives_up(state: Any) -> bool:
            nonlocal seconds_left
            seconds_left -= state.upcoming_sleep
            errors.append(state.outcome.exception())  # None for an unreadable reply
            tries = sum(not (error and error.is_throttled) for error in errors)
            return seconds_left <= 0 or tries >= self.config.max_retries or errors.count(None) >= MAX_UNREADABLE_REPLIES

        retry = tenacity.retry_if_exception_type(OutageError) | tenacity.retry_if_result(_is_unreadable)
        retrying = tenacity.AsyncRetrying(retry=retry, wait=self._wait_after, stop=gives_up)
        try:
            return await retrying(attempt)
        except tenacity.RetryError as error:
            return error.last_attempt.result()

    async def _wait_for_a_turn(self) -> None:
        while True:
            await asyncio.sleep(self._paused_until - time.monotonic())
            async with self._pace:
                if time.monotonic() >= self._paused_until:
                    return

    def _wait_after(self, state: Any) -> float:
        backoff = tenacity.wait_exponential(self.config.retry_delay, max=MAX_BACKOFF_SECONDS)(state)
        if not (outage := state.outcome.exception()) or not outage.is_throttled:
            return max(backoff, outage.wait if outage else 0)
        if (wait := outage.wait or max(backoff, 1)) < self.config.per_entry_timeout_seconds:
            self._paused_until = max(self._paused_until, time.monotonic() + wait)
        return wait

    async def _ask_once(self, request: dict[str, Any], seconds_left: float) -> Reply | Failure:
        timeout = min(getattr(self.config, self._task.timeout_key), seconds_left)
        try:
            async with asyncio.timeout(timeout):  # the client's timeout would let a reply trickle in for ever
                response = await self._client.chat.completions.with_raw_response.create(**request)
        except TimeoutError:
            limit = "per_entry_timeout_seconds" if timeout == seconds_left else self._task.timeout_key
            raise OutageError(Cause.TIMEOUT, f"no reply within {limit} ({getattr(self.config, limit):g})") from None
        except openai.APIStatusError as error:
            return self._rejection(error)
        except openai.APIError as error:
            reason = self._brief(str(error.__cause__ or "") or str(error))
            raise OutageError(Cause.ENDPOINT, f"can't reach {self._url}: {reason}") from None
        try:
            return read_completion(response.text, self._task, self._without_secrets)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise OutageError(Cause.ENDPOINT, f"not a chat completion: {self._brief(response.text)}") from None

    def _rejection(self, error: openai.APIStatusError) -> Failure:
        """Returns only if the fault may lie with this one request."""
        status = error.status_code
        detail = error.body.get("message") if isinstance(error.body, dict) else None
        message = f"HTTP {status}: {self._brief(str(detail or error.body or ''))}"
        if status == 402 or (status == 429 and "insufficient_quota" in error.response.text):
            raise NoQuotaError(f"the account at {self._url} has insufficient quota ({message})") from None
        if error.code == "content_filter":
            return Failure(Cause.REFUSED, f"the endpoint's content filter refused the request ({message})")
        if status == 401:
            raise NotServedError(f"{self._url} refused {KEY_VARIABLE} ({message})") from None
        if status == 404:
            raise NotServedError(f"check base_url {self._url} and model {self.config.model} ({message})") from None
        if status == 429 or status >= 500 or status in _WORTH_RETRYING:
            wait = _retry_after(error.response.headers)
            asked = f" (it asks for a wait of {wait:.3g} s)" if wait else ""
            raise OutageError(Cause.ENDPOINT, message + asked, wait, is_throttled=status == 429) from None
        return Failure(Cause.ENDPOINT, message)

    def _without_secrets(self, text: str) -> str:
        """Servers quote a key or a URL that they refuse."""
        for secret, name in self._secrets.items():
            text = text.replace(secret, name)
        return text

    def _brief(self, text: str) -> str:
        return " ".join(self._without_secrets(text).split())[:300]


def _is_unreadable(result: object) -> bool:
    return isinstance(result, Failure) and result.cause not in (Cause.ENDPOINT, Cause.REFUSED)


def _retry_after(headers: Mapping[str, str]) -> float:
    """Seconds, or 0 if the server names none."""
    with contextlib.suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with contextlib.suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with contextlib.suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0
