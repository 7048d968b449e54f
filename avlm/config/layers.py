"""How the run's, the launcher's and the judge's configs are made: values in layers, to a typed model or a refusal."""

from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from avlm.errors import RefusedError, broken_rule

Config = TypeVar("Config")
DEFAULT = object()  # as a value, it takes back what the layers below it set


class Override(NamedTuple):
    """A key's value as it was given, and where."""

    key: str
    value: Any
    source: str


def build_config(
    layers: Iterable[Override],
    make: Callable[[dict[str, Any], dict[str, str]], Config],
    if_missing: Callable[[str], str | None],
    spell: Callable[[str], str] = str,
    secret: Container[str] = (),
) -> Config:
    """A key's last value wins, and `make` gets the values and their sources. A refusal has a line for each bad key."""
    winners = [layer for layer in {layer.key: layer for layer in layers}.values() if layer.value is not DEFAULT]
    sources = {key: source for key, _, source in winners}
    try:
        return make({key: value for key, value, _ in winners}, sources)
    except ValidationError as error:
        lines: dict[str, str | None] = {}
        for problem in error.errors():
            key, given = next(place for place in problem["loc"][::-1] if isinstance(place, str)), problem["input"]
            if problem["type"] == "missing":
                line = if_missing(key)
            else:
                shown = f"a {type(given).__name__}" if isinstance(given, list | dict) else repr(given)
                rule, source = broken_rule(problem["msg"]), f"(from {sources[key]})"
                line = f"{key} {source} {rule}" if key in secret else f"{spell(key)} is {shown} {source}, but {rule}"
            lines.setdefault(key, line)
        raise RefusedError("\n".join(filter(None, lines.values()))) from None
