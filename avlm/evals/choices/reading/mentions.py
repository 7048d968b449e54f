"""The places where a reply names options, by letter or in their words."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from avlm.evals.choices.reading.wordings import Wording, wordings_of
from avlm.evals.choices.reading.words import stem

_USUAL_LETTERS = "ABCDEFGH"  # for a question whose options weren't found
_CALLS_IT_AN_OPTION = re.compile(r"options?|choices?|letter|statement|opci[oó]n|opção|opzione")
_LABELS_A_THING = re.compile(
    r"player|team|person|speaker|plan|court|lane|point|spot|camera|clip|video|frame|step|part|set|game|side"
)
# These are an option's words only where nothing follows: "it is in", but not "in the corner".
_EVERYDAY = re.compile(r"yes|no|in|out|on|off|up|down|let|right|left|non|both|neith|all|tru|fals|(?:in)?correct|\w")
_ENDS_A_CLAUSE = re.compile(r"[^\w']?|\(\w\)|because|since|as|but|or|and|so|rather|not|side|hand")
_IS_PRAISED = re.compile(r"[Tt]hat|\(?[A-Z]\)?")
_JOINS = re.compile(r"[,;(]? ?(?:or|and|nor|and / or|[/&+-]|vs \.|o|ou|oder|或)? ?(?:maybe|perhaps|possibly|also)?")
_BESIDE = re.compile(r"(?:[.:,(\[-] ?){0,2}")
_OWN_VERB = re.compile(r"would|is|[a-z]+[^sui]s")


@dataclass(frozen=True)
class Mention:
    """A run of a reply's words that names options. `A or B` is one mention with two letters."""

    start: int
    end: int
    letters: frozenset[str]
    has_letter: bool = False
    has_words: bool = False
    is_faint: bool = False  # a bare letter or a part of an option, which may be there for another reason
    is_subject: bool = False  # a letter with a verb after it, or with a word of another language


def find_mentions(words: list[str], options: Mapping[str, str], question: str) -> list[Mention]:
    wordings: dict[str, list[Wording]] = {}
    for wording in wordings_of(tuple(options.items()), question):
        wordings.setdefault(wording.stems[0], []).append(wording)
    stems = [stem(word) for word in words]
    mentions: list[Mention] = []
    at = 0
    while at < len(words):
        quoted = _words_at(words, stems, at, wordings.get(stems[at], []))
        found = _letter_at(words, at, options)
        # Where options' texts are letters, the first letter is the option and the second its text.
        if quoted and (not found or quoted.end > at + 1 or _follows_a_letter(words, at, mentions)):
            found = quoted
        if found and mentions and (joined := _joined(words, mentions[-1], found)):
            mentions[-1] = joined
        elif found:
            mentions.append(found)
        at = found.end if found else at + 1
    return mentions


def _words_at(words: list[str], stems: list[str], at: int, wordings: list[Wording]) -> Mention | None:
    """The longest wording that begins here, so that `forehand winner` isn't taken for `forehand`."""
    is_capitalised = words[at].istitle() and not _word(words, at - 1).istitle()
    ends = [(each.end_in(words, stems, at), each) for each in wordings if is_capitalised or not each.is_surname]
    end = max((end for end, _ in ends), default=0)
    if not end or (end == at + 1 and _is_an_everyday_use(words, stems, at)):
        return None
    longest = [each for its_end, each in ends if its_end == end]
    best = [each for each in longest if not each.is_faint] or longest
    return Mention(at, end, frozenset(each.letter for each in best), has_words=True, is_faint=best[0].is_faint)


def _is_an_everyday_use(words: list[str], stems: list[str], at: int) -> bool:
    before, after = _word(words, at - 1).lower(), _word(words, at + 1).lower()
    if stems[at][-1].isdigit():
        is_pronoun = words[at].lower() == "one" and (after == "of" or before in ("no", "this", "that", "which"))
        return is_pronoun or bool(_LABELS_A_THING.fullmatch(before))
    if stems[at] == "no" and _word(words, at + 2) == "wait":
        return True
    if stems[at] in ("right", "correct") and before == "is" and _IS_PRAISED.fullmatch(_word(words, at - 2)):
        return True
    return bool(_EVERYDAY.fullmatch(stems[at])) and not _ENDS_A_CLAUSE.fullmatch(after)


def _letter_at(words: list[str], at: int, options: Mapping[str, str]) -> Mention | None:
    is_bracketed = len(words[at]) == 3 and words[at][0] == "("
    letter = words[at][1] if is_bracketed else words[at]
    if not (len(letter) == 1 and letter.isascii() and letter.isalpha()):
        return None
    before, after = _word(words, at - 1).lower(), _word(words, at + 1)
    is_called_an_option = bool(_CALLS_IT_AN_OPTION.fullmatch(before))
    if _LABELS_A_THING.fullmatch(before) or after in ("'s", "="):
        return None
    if not (is_bracketed or is_called_an_option):
        if letter.upper() not in (options or _USUAL_LETTERS) or _is_an_initial(words, at, options):
            return None
        if letter in "aiI" and after not in ("", "\n", ".", ")", "is", "or"):
            return None
    end = at + 2 if after == ")" and not is_bracketed else at + 1
    is_faint = not (is_bracketed or is_called_an_option or after == ")")
    start = at - 1 if is_called_an_option and _word(words, at - 2).lower() not in ("answer", "my") else at
    next_word = _word(words, end)
    is_foreign = next_word.isalpha() and not next_word.isascii() and not next_word.istitle()
    is_subject = bool(options and (is_foreign or _OWN_VERB.fullmatch(next_word)))
    is_subject &= next_word not in options.get(letter.upper(), "").lower().split()
    return Mention(start, end, frozenset(letter.upper()), has_letter=True, is_faint=is_faint, is_subject=is_subject)


def _is_an_initial(words: list[str], at: int, options: Mapping[str, str]) -> bool:
    """`C. Alcaraz` is a name if another option than C speaks of Carlos Alcaraz."""
    initial, surname = words[at], _word(words, at + 2)
    if _word(words, at + 1) != "." or not surname.istitle() or surname in options.get(initial, ""):
        return False
    return any(re.search(rf"\b{initial}(?:\w+|\.) {re.escape(surname)}\b", text) for text in options.values())


def _follows_a_letter(words: list[str], at: int, mentions: list[Mention]) -> bool:
    if not mentions or mentions[-1].has_words or at - mentions[-1].end > 1:
        return False
    return words[mentions[-1].end : at] in ([], ["."], [":"], ["-"])


def _joined(words: list[str], first: Mention, second: Mention) -> Mention | None:
    """One mention in place of two, if the second is the first's text, its letter, or its alternative."""
    if second.start - first.end > 5:
        return None
    between, after = " ".join(words[first.end : second.start]).lower(), _word(words, second.end)
    both = Mention(
        first.start,
        second.end + 1 if "(" in between and after == ")" else second.end,
        first.letters | second.letters,
        has_letter=first.has_letter or second.has_letter,
        has_words=first.has_words or second.has_words,
    )
    if first.has_letter and not first.has_words and not second.has_letter and _BESIDE.fullmatch(between):
        if first.letters <= second.letters:
            # In "The answer is B. Red is not seen", a new sentence has begun.
            return None if between == "." and _OWN_VERB.fullmatch(after) else replace(both, letters=first.letters)
        return both if _ENDS_A_CLAUSE.fullmatch(after) and not second.is_faint else None
    if not between and second.has_letter and second.is_faint and not first.is_faint:
        return None  # "(B) A and B"
    is_a_pair = _word(words, first.start - 1).lower() == "both" or (len(first.letters) > 1 and "and" in between)
    has_own_verb = second.is_subject or after in ("is", "was", "would")
    if has_own_verb and between in (",", ";", "and", ", and", "-") and not is_a_pair:
        return None  # "It is B, and A is wrong"
    return both if _JOINS.fullmatch(between) else None


def _word(words: list[str], at: int) -> str:
    return words[at] if 0 <= at < len(words) else ""
