"""The step that the run's, the launcher's and the judge's configs share: typed values to a model, or to a refusal."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager

from pydantic import ValidationError

from avlm.errors import RefusedError, broken_rule


@contextmanager
def validating(
    sources: Mapping[str, str],
    spell: Callable[[str], str] = str,
    if_missing: Callable[[str], str | None] = lambda key: f"{key} is not set",
    secret: Container[str] = (),
) -> Iterator[None]:
    """Around the making of a pydantic model. The refusal has a line for each bad key, with its value's source."""
    try:
        yield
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
