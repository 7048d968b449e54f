"""The options that a question offers."""

import re
import unicodedata
from itertools import pairwise

_MARKER = r"""(?:\*\*)?(?:(?:Option|Choice)\ )?(?P<opening>[(\["']?)(?P<letter>[A-Za-z])
    (?P<closing>[)\]][.:]? | ["']?: | \.(?![A-Za-z]\.) | \u3001 | \ [-\u2013\u2014|](?=\ ))(?:\*\*)?"""
_ON_ITS_OWN_LINE = re.compile(
    rf"^[ \t]*(?:[-*•|]\ )?{_MARKER}[ \t]*(?:\r?\n(?![ \t]*\(?[A-Za-z][).:]))?(?P<text>.*)", re.MULTILINE | re.VERBOSE
)
_WITHIN_A_LINE = re.compile(rf"(?<![^\s\[{{,;:?'\"]){_MARKER}", re.VERBOSE)
_INSTRUCTION = re.compile(r"(?<=\s)(?:Answer|Please|Reply|Respond|Choose|Select|Give|Output|Only)\b")


def read_options(question: str) -> dict[str, str]:
    """Each option's text by its capital letter. Empty unless the question lists at least A and B."""
    return {letter.upper(): text for letter, text in options_as_written(question).items()}


def options_as_written(question: str) -> dict[str, str]:
    """The same, with each letter in the case that the question gives it."""
    if not question.isascii():
        question = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), question)
    lines = _last_list(list(_ON_ITS_OWN_LINE.finditer(question)), may_skip=True)
    if len(lines) > 1 and lines[1]["letter"] in "Bb":
        return {line["letter"]: line["text"].strip().strip("| ") for line in lines}
    markers = _last_list(list(_WITHIN_A_LINE.finditer(question)), may_skip=False)
    if not markers:
        return {}
    texts = [question[marker.end() : following.start()] for marker, following in pairwise(markers)]
    texts.append(_INSTRUCTION.split(question[markers[-1].end() :].partition("\n")[0])[0])
    return {marker["letter"]: _trimmed(text) for marker, text in zip(markers, texts, strict=True)}


def _last_list(markers: list[re.Match[str]], may_skip: bool) -> list[re.Match[str]]:
    """The last run of markers of one style that counts up from A: a worked example may come before the question."""
    lists: list[list[re.Match[str]]] = []
    for marker in markers:
        last = lists[-1][-1] if lists else None
        if last and not may_skip and not marker.string[last.end() : marker.start()][:9].strip():
            continue  # an option's text is itself a letter
        if marker["letter"] in "Aa":
            lists.append([marker])
        elif last and last.group("opening", "closing") == marker.group("opening", "closing"):
            step = ord(marker["letter"]) - ord(last["letter"])
            if step == 1 or (may_skip and step == 2):
                lists[-1].append(marker)
    return next((found for found in reversed(lists) if len(found) > 1), [])


def _trimmed(text: str) -> str:
    """An option within a line, without what parts it from the next."""
    return text.strip().strip(" ,;.?|'\"]}").removesuffix(" or").rstrip(",")
