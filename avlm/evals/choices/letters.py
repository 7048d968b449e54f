"""The option that a reply chose. When in doubt it is none: a guess would be right too often to be noticed.

The options that a reply mentions are found, and each mention is judged by the words around it. The firmest mention is
the choice, unless the reply contests it or takes it back.
"""

import re
from collections.abc import Mapping

from avlm.evals.choices.reading.decision import decide
from avlm.evals.choices.reading.mentions import find_mentions
from avlm.evals.choices.reading.reply import Reply
from avlm.evals.choices.reading.stances import find_stances
from avlm.evals.choices.reading.words import answer_field, stem, words_of

_STRICT = re.compile(r"\s*(?:\*\*)?\(([A-Za-z])\)(?:\*\*)?(?:\s|\Z)")
_AS_TUNED = re.compile(r"\(?([A-Z])(?:[).] ?|\Z)")  # a letter and its option's text need no reading
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q) ?\d*:")  # a base model goes on to set itself another


def read_strictly(reply: str) -> str | None:
    """The earlier tool's rule: the reply begins with a letter in round brackets."""
    match = _STRICT.match(reply)
    return match[1].upper() if match else None


def read_choice(reply: str, options: Mapping[str, str], is_cut_off: bool = False, question: str = "") -> str | None:
    """The option's capital letter. `reply` is without its thinking. Without `question`, fewer sentences are read."""
    if (tuned := _AS_TUNED.match(reply)) and tuned[1] in options and reply[tuned.end() :] in ("", options[tuned[1]]):
        return tuned[1]
    asking = next((sentence for sentence in re.findall(r"[^.?\n]+\??", question) if sentence.endswith("?")), "")
    question = " ".join(words_of(asking or question.strip().partition("\n")[0])).lower()
    if field := answer_field(reply):
        reply, is_cut_off = f"Answer: {field}", False
    if (more := _NEXT_QUESTION.search(reply)) and (letter := _read(reply[: more.start()], options, False, question)):
        return letter
    return _read(reply, options, is_cut_off, question)


def same_words(one: str, other: str) -> bool:
    return plain_words(one) == plain_words(other)


def plain_words(text: str) -> list[str]:
    return text.casefold().rstrip(".! ").split()


def _read(text: str, options: Mapping[str, str], is_cut_off: bool, question: str) -> str | None:
    spelt_out = [letter for letter, option in options.items() if option and same_words(text, option)]
    if len(spelt_out) == 1 and text.strip("(). \n").upper() not in options and not is_cut_off:
        return spelt_out[0]
    words = words_of(text)
    if words[:1] in (["If"], ["Without"]) and "," in words and " if " in f" {question}":
        is_repeated = {*map(stem, words[1 : words.index(",")])} <= {*map(stem, f"is was were {question}".split())}
        words = words[words.index(",") + 1 :] if is_repeated else words  # the question's own condition is no hedge
    if is_cut_off and len(words) > 1 and words[-1] in ("A", "a"):
        words.pop()  # it may have been an article
    reply = Reply(words, find_mentions(words, options, question), is_cut_off)
    letters = decide(reply, find_stances(reply, options, question))
    if len(letters) != 1 or (options and not letters <= options.keys()):
        return None
    return min(letters)
