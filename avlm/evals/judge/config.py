"""The judge's settings, and its key."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args
from urllib.parse import parse_qsl, quote, quote_plus, urlsplit

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, field_validator

from avlm.config.environment import variables
from avlm.errors import RefusedError

KEY_VARIABLE = "CLIENT_API_KEY"
ResultField = Literal[
    "index", "id", "score", "pred", "gt", "conversation", "reasoning", "strengths", "weaknesses", "class", "metadata",
    "metadata_alignment", "model_used", "metadata_mode_used", "raw_response_text",
]  # fmt: skip
MIN_CHUNK_CHARS = 1000  # less would leave no room for a row's texts
_PUBLIC_PARAMETER = "api-version"


class Address(NamedTuple):
    """base_url in the two parts that the client takes. Its query goes with every request, and may hold a secret."""

    base: str
    query: dict[str, str]

    @classmethod
    def parse(cls, url: str) -> Self:
        parts = urlsplit(url)
        # A provider's console shows the whole URL of a request.
        base = parts._replace(query="").geturl().rstrip("/").removesuffix("/chat/completions")
        return cls(base, dict(parse_qsl(parts.query, keep_blank_values=True)))

    @property
    def shown(self) -> str:
        """For messages and files: `...` stands for all of the query but the API's version."""
        parts = [f"{name}={value}" for name, value in self.query.items() if name == _PUBLIC_PARAMETER]
        if len(parts) < len(self.query):
            parts.append("...")
        return f"{self.base}?{'&'.join(parts)}" if parts else self.base

    @property
    def secrets(self) -> set[str]:
        """The rest of the query, in the spellings in which a server might quote it."""
        values = [value or name for name, value in self.query.items() if name != _PUBLIC_PARAMETER]
        return {spelt for value in values for spelt in (value, quote_plus(value), quote(value, safe=""))}


class JudgeConfig(BaseModel):
    """The keys of the judge's config file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    # Who is asked
    base_url: str = Field(repr=False)  # its query may hold a secret, so messages and files get `address.shown`
    model: Annotated[str, StringConstraints(strip_whitespace=True)]
    temperature: float | None = Field(0, ge=0)  # None is left out: some reasoning models refuse any
    reasoning_effort: str | None = None  # each endpoint has its own levels
    max_tokens: PositiveInt = 1000
    max_completion_tokens: PositiveInt | None = None  # sent instead: reasoning models refuse max_tokens
    structured_output: bool = False

    # How hard
    max_workers: PositiveInt = 10
    api_rate_limit: float = Field(0.01, ge=0)
    max_retries: PositiveInt = 10  # attempts, the first included
    retry_delay: float = Field(0.1, ge=0)
    request_timeout_seconds: float = Field(60, gt=0)
    per_entry_timeout_seconds: float = Field(180, gt=0)

    # What is asked
    prompt_file: Path | None = None
    system_prompt: str = ""
    user_prompt: str = ""
    metadata_mode: Literal["user", "system", "omit", "auto"] = "auto"
    metadata_max_chars: int = Field(0, ge=0)
    metadata_compact: bool = True
    max_llm_judge_samples: PositiveInt | None = None

    # What is written
    stats_only: bool = False
    drop_failed: bool = False
    result_fields: Annotated[tuple[ResultField, ...], Field(min_length=1)] = get_args(ResultField)

    # The summary
    summary_chunk_max_chars: int = Field(450_000, ge=MIN_CHUNK_CHARS)
    summary_max_workers: PositiveInt = 4
    summary_request_timeout_seconds: float = Field(180, gt=0)

    @field_validator("result_fields", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        names = value.replace(",", " ").split() if isinstance(value, str) else value
        return [str(name).strip().lower() for name in names] if isinstance(names, list) else names

    @field_validator("metadata_mode", "reasoning_effort", mode="before")
    @classmethod
    def _in_lower_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("base_url")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("should be a URL such as http://localhost:8000/v1")
        if parts.username or parts.password:
            raise ValueError(f"is recorded with the results, so it may hold no password; use {KEY_VARIABLE}")
        if parts.fragment:
            raise ValueError("has a #, and nothing after that is sent; write it as %23")
        if len(parse_qsl(parts.query, keep_blank_values=True)) > len(Address.parse(url).query):
            raise ValueError("has a parameter twice in its query")
        return parts._replace(path=parts.path.rstrip("/")).geturl()

    @property
    def address(self) -> Address:
        return Address.parse(self.base_url)

    @property
    def token_limit_key(self) -> str:
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"


def read_api_key() -> str:
    key = variables.get(KEY_VARIABLE, "").strip()
    if not key:
        raise RefusedError(f"{KEY_VARIABLE} is not set; if the endpoint needs no key, set it to `none`")
    if not (key.isascii() and key.isprintable()):
        raise RefusedError(f"{KEY_VARIABLE} holds a line break or another character that can't be sent")
    return key
