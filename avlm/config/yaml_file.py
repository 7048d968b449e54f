"""Reads YAML. A text is measured first, since a few aliases can stand for billions of values."""

from pathlib import Path
from typing import Any

import yaml

from avlm.errors import RefusedError
from avlm.limits import MAX_NESTING, MAX_YAML_CHARACTERS, MAX_YAML_VALUES
from avlm.text_files import open_text


class _Loader(yaml.SafeLoader):
    """A loader that leaves scalars as text. YAML would turn the name 1.10 into 1.1, and 4:00:00 into 14400."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda loader, node: node.value)


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    try:
        with open_text(path) as file:
            text = file.read(MAX_YAML_CHARACTERS + 1)
        content = parse_yaml(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". The file has no-break spaces; retype them as plain ones" if "\N{NO-BREAK SPACE}" in text else ""
        raise RefusedError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise RefusedError(f"{path}: not valid YAML: {error}") from None
    if content is not None and not isinstance(content, dict):
        raise RefusedError(f"{path} should hold `key: value` lines, not a {type(content).__name__}")
    return {str(key): value for key, value in (content or {}).items()}


def parse_yaml(text: str) -> Any:
    require_within_limits(text)
    return yaml.load(text, _Loader)


def require_within_limits(text: str) -> None:
    """Raises a YAMLError, as any other fault of the text would."""
    if len(text) > MAX_YAML_CHARACTERS:
        raise yaml.YAMLError(f"a YAML file may have at most {MAX_YAML_CHARACTERS:,} characters")
    values = 0
    sizes: dict[str | None, int] = {}  # by anchor
    open_collections: list[tuple[str | None, int]] = []  # each one's anchor, and the count of values before it
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            sizes[event.anchor] = MAX_YAML_VALUES  # an alias inside its own anchor is endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = values - before
        if isinstance(event, yaml.NodeEvent):
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_NESTING:
            problem = f"it may nest at most {MAX_NESTING} levels deep"
        elif values > MAX_YAML_VALUES:
            problem = f"it may hold at most {MAX_YAML_VALUES:,} values, counting all that its aliases stand for"
        else:
            continue
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
