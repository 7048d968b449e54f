"""The ways in which a reply may quote an option."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, dropwhile, pairwise, takewhile

from avlm.evals.choices.reading import cues
from avlm.evals.choices.reading.words import stem, words_of

# These may differ between an option and a reply that quotes it.
_SKIPPED = frozenset([*",;:-()[]!&→", "and", "then", "finally", "his", "her", "its", "their"])
PRONOUNS = frozenset(["he", "she", "it", "they"])
_SUBJECT = re.compile(r"\b(?:does|did|do|is|was|are|happen\w* to) (?:(?:outcome|result) of )?(\w+) (\w*)")


@dataclass(frozen=True)
class Wording:
    """One way to quote an option, as word stems."""

    letter: str
    stems: list[str]
    is_faint: bool = False
    is_surname: bool = False  # which "Double Fault" seems to have too, so "foot fault" must not match
    gaps: dict[str, re.Pattern[str]] = field(default_factory=dict)  # each option's stems, and what may precede them

    def end_in(self, words: list[str], stems: list[str], at: int) -> int:
        """Where a quotation that begins at `at` ends, or 0 if there is none."""
        for last, wanted in pairwise(self.stems):
            start = at + 2 if last in ("yes", "no") and stems[at + 1 : at + 2] == ["."] else at + 1
            if wanted not in stems[start : start + 7]:
                return 0
            at = stems.index(wanted, start)
            text = "".join(f" {word.lower()}" for word in words[start:at])
            fits = wanted in self.gaps and (self.gaps[wanted].fullmatch(text) or cues.ADVERB.fullmatch(text))
            is_harmless = fits and self.gaps.keys().isdisjoint(stems[start:at]) and not cues.ALTERS_A_QUOTE.search(text)
            if not (is_harmless or _SKIPPED.issuperset(stems[start:at])):
                return 0
        return at + 1


def stems_of(words: list[str]) -> list[str]:
    return [stem(word) for word in (words[:-1] if words[-1:] == ["."] else words) if word.lower() not in _SKIPPED]


@lru_cache(maxsize=4096)  # an eval file offers the same options again and again
def wordings_of(options: tuple[tuple[str, str], ...], question: str) -> list[Wording]:
    """Each option's whole text, its title, its names without first names, and the part that sets it apart."""
    texts = {letter: words_of(text) for letter, text in options}
    wholes = [stems_of(words) for words in texts.values()]
    nouns = re.findall(r"(?i)\b(?:an?|the|his|her|its|their) (\w+)", " ".join(text for _, text in options))
    in_phrases = dict.fromkeys(chain(*wholes), cues.ADVERB) | dict.fromkeys(map(stem, nouns), cues.ADJECTIVE)
    shared_start = _shared_length(wholes)
    shared_end = _shared_length([whole[shared_start:][::-1] for whole in wholes])
    understood = {*PRONOUNS, "in", "on", "at", "to", "with", "by", *stems_of(question.split())} - {"not", "no"}
    subjects = [] if {"he", "she"} <= in_phrases.keys() else _SUBJECT.findall(question)[:1]
    wordings = []
    for (letter, words), whole in zip(texts.items(), wholes, strict=True):
        forms = [whole, whole[1:]] if whole[:1] == ["from"] and "to" in whole else [whole]
        if len(whole) > 4 and whole[-1] == "it":  # "and saves the shot" for "and saves it"
            forms.append(whole[:-1])
        at = 1 if whole[:1] in (["yes"], ["no"]) else 0
        if PRONOUNS.intersection(whole[at : at + 1]):  # "the camera zooms" for "It zooms"; either word may be the noun
            forms += [[*whole[:at], stem(subject), *whole[at + 1 :]] for subject in chain(*subjects)]
        gaps = dict.fromkeys(in_phrases, cues.NEXT_STEP) if words.count(",") > 1 else in_phrases
        wordings += [Wording(letter, form, gaps=gaps if len(form) > 2 else {}) for form in forms]
        wordings.append(Wording(letter, list(dropwhile(understood.__contains__, whole)), is_faint=True))
        wordings.append(Wording(letter, stems_of(list(takewhile(lambda word: word not in (":", "("), words)))))
        surnames = [word for word, after in pairwise([*words, ""]) if not (word.istitle() and after.istitle())]
        wordings.append(Wording(letter, stems_of(surnames), is_surname=len(surnames) == 1))
        own_part = whole[shared_start : len(whole) - shared_end]
        wordings.append(Wording(letter, own_part, is_faint=not "".join(own_part)[:1].isdigit()))
    return [wording for wording in wordings if wording.stems]


def _shared_length(lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))))
