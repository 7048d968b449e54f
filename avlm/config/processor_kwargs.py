"""The `processor_kwargs` setting: a mapping, typed and with its keys in order, so that equal ones are spelt alike."""

import math
import re
from collections.abc import Iterator, Mapping
from numbers import Integral, Real

import yaml
from pydantic import JsonValue

from avlm.config.part import spell_value
from avlm.config.yaml_file import parse_yaml

_FORM = "should be a mapping, as in {max_pixels: 200704}, with a space after each colon"
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None, "null": None}
_PRODUCT = re.compile(r"[-+]?\d+(_\d+)*( *\* *\d+)*")  # Qwen's card writes its limits as 256*28*28
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(?P<exponent>e[-+]?\d+)?")


def parse_processor_kwargs(given: object) -> dict[str, JsonValue] | None:
    """From a mapping, or one written as JSON or YAML. An empty one is None."""
    if isinstance(given, str):
        try:
            given = parse_yaml(given)
        except yaml.YAMLError as error:
            raise ValueError(f"{_FORM} ({getattr(error, 'problem', error)})") from None
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise ValueError(_FORM)
    return _typed_mapping(given) or None


def _typed_mapping(given: Mapping[object, object]) -> dict[str, JsonValue]:
    if not all(isinstance(key, str) and key.isidentifier() for key in given):
        raise ValueError(f"{_FORM} and an argument's name before it")
    return {str(key): _typed(given[key]) for key in sorted(given, key=str)}


def _typed(value: object) -> JsonValue:
    if isinstance(value, str):
        value = _read_scalar(value)
    if value is None or isinstance(value, bool) or (isinstance(value, str) and value.isprintable()):
        return value
    if isinstance(value, Mapping):
        return _typed_mapping(value)
    if isinstance(value, list | tuple):
        return list(map(_typed, value))
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    raise ValueError(f"should hold only numbers, booleans, words, lists and mappings, not {value!r}")


def _read_scalar(text: str) -> object:
    """Our YAML reader leaves scalars as text, and no field declares the types of these."""
    word = text.strip().lower()
    if _PRODUCT.fullmatch(word):
        return math.prod(map(int, word.split("*")))
    if decimal := _DECIMAL.fullmatch(word):
        number = float(word)
        return int(number) if decimal["exponent"] and number.is_integer() else number  # 1e6 counts pixels
    return _WORDS.get(word, text)


def label_entries(mapping: Mapping[str, JsonValue]) -> Iterator[str]:
    """For a folder's name or a table, as in `size.longest_edge=512`."""
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from (f"{key}.{entry}" for entry in label_entries(value))
        else:
            yield f"{key}={'+'.join(map(spell_value, value if isinstance(value, list) else [value]))}"
