"""Reads which option a reply chose. When in doubt it reads none: a guess would be right too often to be noticed."""

import re
import unicodedata
from collections.abc import Iterator, Mapping

_STRICT = re.compile(r"\s*(?:\*\*)?\(([A-Za-z])\)(?:\*\*)?(?:\s|\Z)")
_USUAL_LETTERS = "ABCDEFGH"  # for a question whose options weren't found
_MAX_STATEMENTS = 20  # a model that loops makes thousands

_PLAIN = re.compile(r"[A-Za-z0-9 .,:;()-]*")
_WRAPPED_ANSWER = re.compile(r"<answer>\s*|\\boxed\{(?=\s*\(?[A-Za-z]\)?\s*\})", re.IGNORECASE)
_LATEX_TEXT = re.compile(r"\\(?:text|math)\w*\{([^{}]*)\}")
_DECORATION = re.compile(
    r"""</(?:answer|s|b)>|<b>(?=.*</b>)|<\|\w+\|>|\\[()\[\]]|[*_`$"“”«»{}#>→✅]|(?<!\w)['\u2018]|['\u2019](?!\w)""",
    re.IGNORECASE,
)
_JSON_ANSWER = re.compile(r'(?:```\w*\s*)?\{[^{}]*?"answer"\s*:\s*"([^"]*)"[^{}]*\}[\s`]*', re.IGNORECASE)
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q) ?\d*:")  # a base model goes on to set itself another

# A letter is told from a word such as "a" or "I" by its brackets, or by what follows it.
_LETTER = re.compile(
    r"""[\s:-]*(?:(?i:option|choice|letter)\s+)?(?:
        [(\[]\s*(?P<bracketed>[A-Za-z])\s*[)\]]
      | (?![Aa]\ \([^()]*\)\ (?!(?:is|was|because|since|as)\b)[a-z] | a,\ (?!because|since))
        (?P<bare>[A-Za-z])(?=[ \t]*(?:$|\)|[.,:;!](?:\s|$)) | [ \t]+[-\u2013\u2014(] | \u2014)
      | (?P<capital>[A-Z])(?=[ \t]+(?:because|since|as|is\ (?:the\ )?(?:correct|right|best|answer))\b)
    )""",
    re.VERBOSE | re.MULTILINE,
)
_NO_WORD = re.compile(r"[\s:-]*([B-H])(?= )")  # enough after "the answer is"
_STATEMENT = re.compile(
    r"""\b(?:
        (?:answer|(?:correct|right|best|final|my)\ (?:option|choice|pick)|^(?:option|choice))\b
        (?:\ (?:here|to\ (?:the|this)\ question))?
        (?:\s*[:=-] | \ (?:is|was|(?:would|should|must|has\ to|seems\ to|appears\ to)\ be|looks\ like)\b)
      | I(?:['\u2019](?:d|ll)|\ would|\ will)?\ (?:choose|pick|select|say|go\ with)\b
      | it(?:['\u2019]s|\ is|\ must\ be)\b
      | \A(?:most\ likely|probably|clearly|definitely)\b
    )(?:\ (?:most\ likely|likely|probably|clearly|definitely|therefore|actually)\b)?""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_CALLED_CORRECT = re.compile(
    r"(?:\(|(?i:option|choice) |(?<![^.,:!\n]) ?)[A-Z]\)? is (?:the )?(?:correct|right|best|answer)\b"
)
_MARKER = re.compile(r"(?<!\w)\(?([A-Z])[).:]+ *(?:- +)?")
_BRACKETED = re.compile(r"(?<![\w)])\(([A-Z])\)")
_LISTED = re.compile(r"^[ \t-]*\(?([A-Z])(?:[).:]\s|[).:]?$)", re.MULTILINE)
_LIST_GOES_ON = re.compile(r".*\n\s*(?:- )?\(?B(?:[).:]+(?! (?:is|was)\b)\s|[).:]*$)", re.MULTILINE)
_SURNAME = re.compile(r"\. ([A-Z]\w+)")
_EXPLANATION = re.compile(r"^(?:explanation|reason|why|(?:the )?other)", re.IGNORECASE | re.MULTILINE)
_RIVAL = re.compile(
    r"[\s).]*(?:[,;/&-]|\b(?:or|and|maybe|perhaps|possibly|(?i:option))\b|\s)*+"
    r"(?:\([A-Za-z]\)|[A-Z](?=[ \t]*(?:$|[.,;)/?]|(?:or|and)\b)))(?! (?:is|was|are|would be \w+ if)\b)",
    re.MULTILINE,
)
_ALTERNATIVE = re.compile(r"\b(?:or(?: maybe| perhaps| possibly)?(?: option)? \(?|but (?:option |\())([A-Z])\b")
_DISMISSED = re.compile(
    r"\)?(?:\?|[ ,:-]*(?:(?:is|was|seems|looks) )?(?:(?:incorrect|wrong|unlikely)(?: because|[.,;]|$))"
    r"| (?:(?:is|would be) (?:the )?(?:correct|right|best)(?: answer)? )?(?:only )?if\b"
    r"| (?:is|can be) (?:ruled out|eliminated|excluded)\b"
    r"| (?:(?:is|was|does|can) ?(?:not|n.t)|can.t|could|might|says|means|would(?! be (?:the|correct)))\b)",
    re.IGNORECASE | re.MULTILINE,
)
_SUPPOSED = re.compile(r"\b(?:if|whether|unless|either|maybe|perhaps|might|could|unsure|suppose)\b", re.IGNORECASE)
_DENIED = re.compile(
    r"(?:\b(?:not|cannot|never|neither|nor|both|wrong|incorrect|(?<!no )doubt|rules? out|eliminate|exclude|except"
    r"|unlikely|at first|(?:initially|I) thought)|n['\u2019]t)\b",
    re.IGNORECASE,
)
_SET_ASIDE = re.compile(
    r"\b(?:(?:second|next|least)(?:[ -](?:best|likely))?|anything but|e\.g\.,?|player|team)[ -]\Z", re.IGNORECASE
)
_SECOND_THOUGHTS = re.compile(
    r"(?:^|[.,!] |\bbut )(?:wait|hmm|on second thought|let me (?:re|check|think|look))", re.IGNORECASE | re.MULTILINE
)
_CORRECTION = re.compile(r"\b(?:no,? wait|actually,|sorry|correction|I meant?|could also be)(?!\w)", re.IGNORECASE)
_NAMED = re.compile(r"(?<![\w.])([A-Z])(?=[).,]|$)", re.MULTILINE)
_CONCLUSION = re.compile(
    r"(?:\b(?:so|thus|hence|therefore|matches|corresponds to),? |[.!] |[:\n])\s*(?:option )?\Z", re.IGNORECASE
)


def read_strictly(reply: str) -> str | None:
    """The earlier tool's rule: the reply begins with a letter in round brackets."""
    match = _STRICT.match(reply)
    return match[1].upper() if match else None


def read_choice(reply: str, options: Mapping[str, str], is_cut_off: bool = False) -> str | None:
    """The option's capital letter. `reply` is without its thinking."""
    if (letter := read_strictly(reply)) and reply[3:].strip() in ("", options.get(letter)):
        return letter  # as fine-tuned models answer
    if field := _JSON_ANSWER.fullmatch(reply):
        reply, is_cut_off = f"Answer: {field[1]}", False
    elif (more := _NEXT_QUESTION.search(reply)) and (letter := read_choice(reply[: more.start()], options)):
        return letter
    text = _undecorated(reply).removesuffix(" A" * is_cut_off)  # that may have been an article
    if len(text) <= 2 and text.rstrip(".") in options:
        return text[0]
    texts = {letter: _undecorated(option).rstrip(".") for letter, option in options.items()}
    if text.strip("().").upper() not in options and (letter := _option_spelt_out(text, texts)):
        return letter
    text = _without_option_texts(text, texts)
    for start, letter, end in _candidates(text, texts, is_cut_off):
        if _is_denied(text[:start]) or _DISMISSED.match(text, end) or _is_an_initial(letter, text[end:], texts):
            continue
        return None if _is_undecided(text[end:], letter) else letter
    return None


def same_words(one: str, other: str) -> bool:
    return one.casefold().rstrip(".! ").split() == other.casefold().rstrip(".! ").split()


def _undecorated(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text.strip()
    text = _LATEX_TEXT.sub(r"\1", unicodedata.normalize("NFKC", text).replace("\r\n", "\n").replace("\u3002", "."))
    return _DECORATION.sub("", _WRAPPED_ANSWER.sub("\nAnswer: ", text)).strip()


def _option_spelt_out(text: str, texts: Mapping[str, str]) -> str | None:
    letters = [letter for letter, option in texts.items() if option and same_words(text, option)]
    if not letters and text[1:2] == " " and text[0] in texts and same_words(text[2:], texts[text[0]]):
        return text[0]
    return letters[0] if len(letters) == 1 else None


def _without_option_texts(text: str, texts: Mapping[str, str]) -> str:
    """`B. two shots` becomes `(B)`, so that an option's own words aren't taken for doubts or letters."""
    for marker in reversed(list(_MARKER.finditer(text))):
        option = texts.get(marker[1], "")
        end = marker.end() + len(option)
        if option and same_words(text[marker.end() : end], option) and not text[end : end + 1].isalnum():
            text = f"{text[: marker.start()]}({marker[1]}){text[end:]}"
    return text


def _candidates(text: str, texts: Mapping[str, str], is_cut_off: bool) -> Iterator[tuple[int, str, int]]:
    """Places where a choice may stand, the weightiest first: the last statement, the opening, the closing words."""
    stated = [(match.start(), match.end(), match[0].lower().startswith("it")) for match in _STATEMENT.finditer(text)]
    stated += [(match.start(), match.start(), False) for match in _CALLED_CORRECT.finditer(text)]
    for start, end, is_casual in sorted(stated, reverse=True)[:_MAX_STATEMENTS]:
        line = text[end:].lstrip(" :\n").partition("\n")[0]
        if not is_casual and len(line) > 2 and (letter := _option_spelt_out(line, texts)):
            yield start, letter, text.index(line, end) + len(line)
        elif found := _letter_at(text, end, texts):
            if not (found[0] == "A" and "\n" in text[end : found[1]] and _LIST_GOES_ON.match(text, found[1])):
                yield start, *found
        elif not is_casual and (match := _NO_WORD.match(text, end)):
            yield start, match[1], match.end()

    if len(set(_LISTED.findall(_EXPLANATION.split(text)[0]))) > 1:
        return  # it goes through the options
    if found := _letter_at(text, 0, texts):
        yield 0, *found
    elif not is_cut_off:
        yield from _closing_letter(text.rstrip(".! "), texts)


def _closing_letter(text: str, texts: Mapping[str, str]) -> Iterator[tuple[int, str, int]]:
    """A letter that ends the reply: after a conclusion, or as the only one in brackets."""
    is_bracketed = bool(_BRACKETED.fullmatch(text[-3:]))
    start = max(0, len(text) - (3 if is_bracketed else 1))
    is_the_only_one = is_bracketed and len(set(_BRACKETED.findall(text))) == 1
    concludes = (is_bracketed or text[-1:].isupper()) and _CONCLUSION.search(text[:start][-40:])
    if (is_the_only_one or concludes) and (found := _letter_at(text, start, texts)):
        yield start, *found


def _letter_at(text: str, position: int, options: Mapping[str, str]) -> tuple[str, int] | None:
    match = _LETTER.match(text, position)
    if not match:
        return None
    letter = (match["bracketed"] or match["bare"] or match["capital"]).upper()
    return (letter, match.end()) if match["bracketed"] or letter in (options or _USUAL_LETTERS) else None


def _is_denied(before: str) -> bool:
    sentence = re.split(r"[.!?]\s|\n", before[-300:])[-1]
    clause = re.split(r"[,;:]|\b(?:so|thus|hence|therefore|but|and the)\b", sentence)[-1]
    return bool(_SUPPOSED.search(sentence) or _DENIED.search(clause) or _SET_ASIDE.search(before[-30:]))


def _is_an_initial(letter: str, after: str, texts: Mapping[str, str]) -> bool:
    """`C. Alcaraz` is a name if other options than C speak of Carlos Alcaraz."""
    if not (surname := _SURNAME.match(after)) or surname[1] in texts.get(letter, ""):
        return False
    return any(re.search(rf"\b{letter}(?:\w+|\.) {surname[1]}\b", option) for option in texts.values())


def _is_undecided(after: str, letter: str) -> bool:
    line = after.partition("\n")[0]
    if (rival := _RIVAL.match(line)) and rival[0].rstrip(")")[-1].upper() != letter:
        return True
    if (correction := _CORRECTION.search(after)) and set(_NAMED.findall(after, correction.end())) - {letter}:
        return True
    return bool(set(_ALTERNATIVE.findall(line)) - {letter} or _SECOND_THOUGHTS.search(after))
