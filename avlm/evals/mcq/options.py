"""The options that a question offers."""

import re
import string

_ON_ITS_OWN_LINE = re.compile(r"^[ \t]*(?:[-*] )?[(\[]?([A-Za-z])(?:[)\]][.:]?[ \t]*|[.:][ \t]+)(.*)", re.MULTILINE)
_WITHIN_A_LINE = re.compile(r"(?<!\S)\(?([A-Za-z])[).] +(.*?)(?=[,;]? +\(?[A-Za-z][).] |$)", re.MULTILINE)


def read_options(question: str) -> dict[str, str]:
    """Each option's text by its capital letter. Empty unless the question lists at least A and B."""
    for pattern in (_ON_ITS_OWN_LINE, _WITHIN_A_LINE):
        lists: list[dict[str, str]] = [{}]
        for letter, text in pattern.findall(question):
            if letter in "Aa":
                lists.append({})
            if string.ascii_uppercase.index(letter.upper()) == len(lists[-1]):
                lists[-1][letter.upper()] = text.strip()
        # A worked example may come before the real question.
        if options := next((found for found in reversed(lists) if len(found) > 1), None):
            return options
    return {}
