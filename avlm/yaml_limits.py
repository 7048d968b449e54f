"""Measures a YAML text before anything is built from it: a few aliases can stand for billions of values."""

import yaml

from avlm.limits import MAX_NESTING, MAX_YAML_CHARACTERS, MAX_YAML_VALUES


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
