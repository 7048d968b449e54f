"""A reply or an option as a list of words and marks, without markup, articles or differences of spelling."""

import json
import re
import unicodedata
from functools import lru_cache
from itertools import pairwise

_ANSWER_KEY = r"(?:(?:final|correct|best|selected|chosen|predicted)[ _]?)?(?:answer|choice|option|letter|prediction)"
_JSON_KEY = re.compile(rf"{_ANSWER_KEY}(?:[ _]?(?:letter|choice))?", re.IGNORECASE)
_NUMBER_WORDS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = (
    {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())}
    | {word: str(20 + 10 * place) for place, word in enumerate(_TENS.split())}
    | {"once": "1", "twice": "2", "1st": "first", "2nd": "second", "3rd": "third"}
)
_IRREGULAR = {"won": "win", "heard": "hear", "seen": "see", "shown": "show", "worn": "wear", "people": "person"}
_IRREGULAR |= {"yeah": "yes", "yep": "yes", "nope": "no", "into": "in", "onto": "on", "towards": "toward"}
_PLACES = ("first", "second", "third", "fourth", "fifth")
_BY_PLACE = re.compile(rf"\b[Tt]he ({'|'.join(_PLACES)}) option\b")
# What follows the letter A and never the article.
_AFTER_A_LETTER = r"""(?:is|was|and|or|nor|because|since|as|given|based|would|could|might|can|does|has|seems|looks
    |appears|fits|matches|describes|best\ (?:fits|matches|describes)|for|with|here|but|if|it|the
    |then|though|considering|due|clearly)\b"""

_REWRITES = [
    (re.compile(pattern, re.VERBOSE | re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"\\(?:text|math)[a-z]{0,8}\{([^{}]*)\}", r"\1"),
        (rf"\\boxed\b | <(?i:{_ANSWER_KEY})> | <\|begin_of_box\|>", " answer: "),
        (r"</(?!b>)\w+> | \[/\w+\] | <br\ ?/?>", "\n"),
        (r"</?(?:\w{2,20}|[bip])> | <\|\w+\|> | \\[()\[\],\ ] | ^```\w* | ^[ \t>]+(?=\ )", " "),
        (r"(?:\*\*|\[\[)([A-Z])(?:\*\*|\]\])", r"(\1)"),
        (r"[\u2018\u2019]", "'"),
        (r"""[*`$"“”«»{}\#\r] | (?<!\w)' | '(?!\w)""", ""),
        (r"~~[^~\n]{1,200}~~", ""),
        (r"[-=]>|⇒", "→"),
        (r"(?<=\d)\ ?[-\u2013]\ ?(?=\d)", "-"),
        (r"[\u2013\u2014|] | --+", " - "),
        (r"[✅✓✔☑]", " - correct - "),
        (r"[❌✗✘]", " - wrong - "),
        (r"\u3002 | \.{2,}", "."),
        (r"^[ \t]*(?:[-•+]|\d{1,2}[.)])[ \t]+(?=\S)", ""),
        (r"(?i:\bcan(?:'t|not)\b)", "can not"),
        (r"^(Yes|No)(?=\ (?:it|he|she|they|there|the|this)\b)", r"\1,"),
        (r"n't\b", " not"),
        (r"\b((?i:it|that|there|answer))'s\b", r"\1 is"),
        (r"\bI'(?:d|ll|m)\b", "I"),
        # Turns of speech that only look like conditions or denials
        (r"\b[Ii]f\ (?:I\ (?:had|have|must|were\ to|am|not|see)\b|forced|you\ look)[\w\ ]{0,24}(?=[,.]|$)", ""),
        (r"(?i:\b(?:(?:without|beyond)\ (?:a\ |any\ )?|no\ )doubt|\bnone\ other\ than|\bone\ (?:by|after)\ \w+)\b", ""),
        (r"\b(?:can|could)\ only\ be\b", "must be"),
        (r"\b(?i:e\.g\.)", "for example"),
        (r"\bfollowed\ by\b", "then"),
        (r"\b((?:start|begin)s?|started)\ to\b", r"\1"),  # so that "to rain" and "raining" are one
        (r"\b((?i:s?he|they))\ (?:is|are|was|were)(?=\ \w{2,}ing\b)", r"\1"),
        (r"(?<![\w)])[(\[]\ ?([A-Za-z])\ ?[)\]]", r" (\1) "),
        # The article. After a word, as in "Team A wins", a capital A is a letter.
        (
            rf"""(?: \b(?:[Tt]he|[Aa]n) | (?<![\w'-])a | (?:(?<=\bis\ )|(?<![\w'-])(?<!\w\ ))A )
            \ (?!{_AFTER_A_LETTER}) (?=\w|\(\w+\)\ (?!{_AFTER_A_LETTER})[a-z]) | \b[Tt]he\ """,
            "",
        ),
    )
]
_WORD = re.compile(
    r"""(?<!\w)\([A-Za-z]\)
      | (?:(?<![\w)])-)?\d+(?:[-.,:/]\d+)*[a-z]*
      | [A-Za-z](?:\.[A-Z]\b)+\.? | [A-Za-z]-[a-z]{2,} | [a-z]\([A-Za-z]\)  # A.J., C-shaped and f(A) hold no letter
      | [A-Za-z\u00c0-\u052f]+\d* | 's\b | \n | [^\s_\ufe0f]""",
    re.VERBOSE,
)
_ENDING = re.compile(r"(?<=\w{3})(?:ing|ed|ers?|es|e|(?<!s)s)$")


def words_of(text: str) -> list[str]:
    """A letter in brackets is one word, and so are `15-0` and `-1.5`. Capitals are kept."""
    text = unicodedata.normalize("NFKC", text)
    text = _BY_PLACE.sub(lambda place: f"option {'ABCDE'[_PLACES.index(place[1])]}", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return [word for last, word in pairwise(["", *_WORD.findall(text.strip())]) if not last == word == "\n"]


@lru_cache(maxsize=65536)  # a run repeats its words, and the endings are slow to match
def stem(word: str) -> str:
    """What `serves` and `Served`, or `two` and `2`, have in common."""
    word = word.casefold()
    return (
        _NUMBERS.get(word)
        or _IRREGULAR.get(word)
        or re.sub(r"([bgmnpt]|(?<=\w{3}e)l)\1$", r"\1", _ENDING.sub("", word))
    )


def answer_field(reply: str) -> str | None:
    """The answer of a reply that is one JSON object."""
    text = reply.strip("` \n").removeprefix("json").lstrip()
    if not text.startswith("{"):
        return None
    try:
        fields = json.loads(text, object_pairs_hook=list)  # a key may be there twice
    except (ValueError, RecursionError):
        return None
    return ", ".join(str(value) for key, value in fields if _JSON_KEY.fullmatch(key)) or None
