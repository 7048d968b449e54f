"""What a multiple-choice row's ground truth says, or why the row can't be scored."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from avlm.evals.choices.letters import read_choice, read_strictly, same_words
from avlm.evals.record import Prediction

MISSING = "the row has no ground_truth"
SEVERAL_OPTIONS = "the ground_truth names several options"
NO_SUCH_OPTION = "the ground_truth's letter is not among the options"
TWO_MINDS = "the ground_truth has one option's letter and another's text"
NO_OPTION = "the ground_truth names no option"

_BLANKS = ("", "nan", "none", "null", "n/a", "-", "?")  # what exports and people leave in an empty cell
_JOINER = r"(?:[,;/&+|\n]|\band\b|\bor\b)"
_LETTER = r"""[(\['"]*+\b[A-Z]\b[)\]'"]*+"""
_LIST_OF_LETTERS = re.compile(rf"{_LETTER}(?:(?: |{_JOINER})*{_LETTER})+\.?")
_ANOTHER_LETTER = re.compile(rf"(?:^|{_JOINER})\s*\([A-Za-z]\)")
_LEADING_LETTER = re.compile(r"\**(?:\(([A-Za-z])\)[.:,]?|([A-Z])[.):](?!\S))\**\s*(.*)", re.DOTALL)


class Truth(NamedTuple):
    """An option's letter, or the problem. With neither, the question lists no options and the truth is its words."""

    letter: str | None = None
    problem: str | None = None


def read_truth(row: Prediction, options: Mapping[str, str]) -> Truth:
    text = row.truth
    if (letter := read_strictly(text)) and letter in options and text[3:].strip() in ("", options[letter]):
        return Truth(letter)  # as most files have it
    if not any(same_words(text, option) for option in options.values() if option):
        if text.lower() in _BLANKS:
            return Truth(problem=MISSING)
        if _LIST_OF_LETTERS.fullmatch(text) and (not options or len(options.keys() & set(text)) > 1):
            return Truth(problem=SEVERAL_OPTIONS)
        if match := _LEADING_LETTER.fullmatch(text):
            return _with_letter((match[1] or match[2]).upper(), match[3], row.question, options)
    letter = read_choice(text, options) if text else None
    if options and letter not in options:
        is_a_letter = len(text) == 1 and text.isalpha()
        return Truth(problem=NO_SUCH_OPTION if letter or is_a_letter else NO_OPTION)
    return Truth(letter)


def _with_letter(letter: str, rest: str, question: str, options: Mapping[str, str]) -> Truth:
    """A truth that begins with a letter. An option's own text may name others, as in `(C) Both (A) and (B)`."""
    if letter not in options and f"({letter}) {rest}".strip() in question:  # in a layout that read_options misses
        return Truth(letter)
    if options and letter not in options:
        return Truth(problem=NO_SUCH_OPTION)
    own = options.get(letter, "")
    if same_words(rest, own):
        return Truth(letter)
    if _ANOTHER_LETTER.search(rest.removeprefix(own)):
        return Truth(problem=SEVERAL_OPTIONS)
    if rest and any(same_words(rest, other) for other in options.values()):
        return Truth(problem=TWO_MINDS)
    return Truth(letter)
