"""The judge's base_url, whose query is sent with every request and may hold a secret."""

from typing import NamedTuple, Self
from urllib.parse import parse_qsl, quote, quote_plus, urlsplit

_PUBLIC_PARAMETER = "api-version"


class Address(NamedTuple):
    """A URL in the two parts that the client takes."""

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
