"""Reads a flat YAML mapping, keeping each scalar as it was typed."""

from pathlib import Path
from typing import Any

import yaml

from avlm.errors import RefusedError
from avlm.limits import MAX_YAML_CHARACTERS
from avlm.text_files import open_text
from avlm.yaml_limits import require_within_limits


class _Loader(yaml.SafeLoader):
    """YAML's guesses would turn the name 1.10 into 1.1 and the time 4:00:00 into 14400, so settings do the typing."""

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
        require_within_limits(text)
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". The file has no-break spaces; retype them as plain ones" if "\N{NO-BREAK SPACE}" in text else ""
        raise RefusedError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise RefusedError(f"{path}: not valid YAML: {error}") from None
    if content is not None and not isinstance(content, dict):
        raise RefusedError(f"{path} should hold `key: value` lines, not a {type(content).__name__}")
    return {str(key): value for key, value in (content or {}).items()}
