"""A flat row's options, and the one that its answer names. Both are written as the playbooks' rows have them."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from avlm.config.parts import AnswerFormat
from avlm.data.flat.cells import as_list, as_text
from avlm.errors import RefusedError, RowError

LABEL = re.compile(r"(?:\(([A-Za-z])\)[.:]?|([A-Za-z])(?:\)|[.:](?![A-Za-z]\.)))\s*")
_LABEL_WITHIN = re.compile(r"[,;|]?\s+(?=\(?[A-Za-z][).:]\s)")
_SEPARATORS = ("\n", "|", ";", ", ", ",")  # the first that a cell has parts its options
_LETTER = re.compile(r"(?:option |choice )?[(\[]?([a-z])[)\]]?")
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:\.0*)?")
_FIRST_INDEX = {"index_from_0": 0, "index_from_1": 1}


def read_options(cells: Mapping[str, Any]) -> list[str]:
    """From one cell that lists them or a cell for each, by header."""
    if len(cells) == 1:
        [(header, value)] = cells.items()
        options = [as_text(item, header) for item in _items(value, header)]
    else:
        options = [as_text(value, header) for header, value in cells.items()]
    while options and not options[-1]:
        options.pop()
    if "" in options:
        raise RowError(f"option {options.index('') + 1} is empty, and a later one is not; fill it or close the gap")
    if len(options) == 1:
        raise RowError("the row has only one option; give each a column A, B, C, or part them by | in one cell")
    if len(options) > len(ascii_uppercase):
        raise RowError(f"the row has {len(options)} options, and there are {len(ascii_uppercase)} letters")
    return [" ".join(option.splitlines()) for option in _without_labels(options) or options]


def _items(value: Any, header: str) -> Sequence[Any]:
    if isinstance(value, dict):
        by_letter = {key.strip("(). ").upper(): item for key, item in value.items()}
        if sorted(by_letter) != list(ascii_uppercase[: len(value)]):
            raise RowError(f"`{header}` should be a list, or an object with the keys A, B, C")
        return [by_letter[letter] for letter in sorted(by_letter)]
    if isinstance(value, list):
        return value
    text = as_text(value, header)
    if (listed := as_list(text)) is not None:
        return listed
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    if _without_labels(labelled := _LABEL_WITHIN.split(text)):
        return labelled
    separator = next((separator for separator in _SEPARATORS if separator in text), "\n")
    return [item for item in text.split(separator) if item or separator != "\n"]


def _without_labels(items: Sequence[str]) -> list[str]:
    """Empty unless all begin with their own letter, as in `A. Near`."""
    if items and items[0].startswith("(a)") and "(b)" in items[0]:  # an order of the question's steps
        return []
    texts = []
    for letter, item in zip(ascii_uppercase, items, strict=False):
        label = LABEL.match(item)
        if not label or (label[1] or label[2]).upper() != letter or label.end() == len(item):
            return []
        texts.append(item[label.end() :])
    return texts if len(texts) == len(items) > 1 else []


def options_within(question: str) -> list[str]:
    """Those that the question lists itself: a line for each, or (A) and (B) within a line."""
    lines = [line.strip() for line in question.splitlines()]
    listed = [line for line in lines[1:] if LABEL.match(line)]
    return _without_labels(listed) or _without_labels(
        [part.strip() for part in re.split(r"(?=\([A-Z]\))", question)[1:]]
    )


def with_options(question: str, options: Sequence[str]) -> str:
    if not options:
        return question
    if own := options_within(question):
        asked, listed = list(map(_folded, own)), list(map(_folded, options))
        if asked == listed:
            return question
        if "\n" in question and set(asked) & set(listed):  # or else its (A) and (B) are what the options speak of
            raise RowError("the question lists other options than its columns do; keep one of the lists")
    return "\n".join([question, *(_lettered(place, options) for place in range(len(options)))])


def ground_truth(answer: str, options: Sequence[str], form: AnswerFormat) -> str:
    """With `auto`, an answer that names no option stays as it is, for the scorer to read or to report."""
    if not answer or not options:
        return answer
    readings = _readings(answer, options)
    if form != "auto":
        if form not in readings:
            raise RowError(f"the answer {answer!r:.60} names no option, read as answer_format: {form}")
        return _lettered(readings[form], options)
    if not readings:
        return answer
    if len(set(readings.values())) > 1 or readings.keys() <= _FIRST_INDEX.keys():
        meanings = ", or ".join(f"{name} for {_lettered(place, options):.30}" for name, place in readings.items())
        raise RefusedError(f"the answer {answer} doesn't say which option it means. Set answer_format: {meanings}")
    return _lettered(min(readings.values()), options)


def _readings(answer: str, options: Sequence[str]) -> dict[str, int]:
    """The option's place by each `answer_format` that finds one."""
    folded, readings = _folded(answer), {}
    if letter := _LETTER.fullmatch(folded):
        readings["letter"] = ord(letter[1]) - ord("a")
    texts = list(map(_folded, options))
    if answer in options or folded in texts:
        readings["text"] = options.index(answer) if answer in options else texts.index(folded)
    elif label := LABEL.match(answer):
        place = ascii_uppercase.index((label[1] or label[2]).upper())
        if texts[place : place + 1] == [_folded(answer[label.end() :])]:
            readings["letter"] = readings["text"] = place
    if number := _WHOLE_NUMBER.fullmatch(folded):
        readings |= {form: int(number[1]) - first for form, first in _FIRST_INDEX.items()}
    return {form: place for form, place in readings.items() if 0 <= place < len(options)}


def _lettered(place: int, options: Sequence[str]) -> str:
    return f"({ascii_uppercase[place]}) {options[place]}"


def _folded(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2019", "'").replace("\u2013", "-")
    return " ".join(text.casefold().split()).removesuffix(".0").rstrip(".")
