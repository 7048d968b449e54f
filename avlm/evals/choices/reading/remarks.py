"""Answers and mere remarks in an option's words: to "Who won?", "Bo won" is an answer and "Bo serves" is not."""

import re
from collections.abc import Mapping

from avlm.evals.choices.reading import cues
from avlm.evals.choices.reading.reply import Reply
from avlm.evals.choices.reading.wordings import PRONOUNS, stems_of
from avlm.evals.choices.reading.words import stem, words_of

_SMALL = """is was are were be has had of in on at to by for from with that this it who which what as and because since
    when after into down here today one his her he she they there i we so but rather not clearly then can while once
    near inside behind throughout across over through toward along against"""
_SMALL_WORDS = frozenset(_SMALL.split())
_ASKS_WHO = re.compile(r"^(?!what|how|why|where).*\b(?:who|which (?:player|team|person))\b")
_ASKS_FOR_THE_END = re.compile(r"\b(?:last|ends?|final(?:ly)?|finish\w*|after|next|outcome|result)\b")
_PLACED = re.compile(r" (?:from|by|in|into|to|at)((?: \w+){1,2})( \w+ \w+)")  # "a lob from the line wins the point"
_SENTENCE_LENGTH = 4  # an option of so many words isn't quoted by chance


class Topic:
    """What a question asks, and what a reply to it says as a whole."""

    def __init__(self, reply: Reply, options: Mapping[str, str], question: str) -> None:
        self.reply, self.question = reply, question
        self.asked = {stem(word) for word in question.split() if word.isalnum() and word not in _SMALL_WORDS}
        self.options = [set(stems_of(words_of(text))) for text in options.values()]
        self.said = {stem(word) for word in reply.words}
        self.is_english = any(word in _SMALL_WORDS or word.endswith("ing") for word in reply.words)

    def remarks_among(self, numbers: list[int]) -> list[int]:
        """Which of the mentions in passing are no answer. If two options may each be meant, neither's words count."""
        mentions = self.reply.mentions
        kept = {number for number in numbers if mentions[number].has_letter or not self._is_an_aside(number)}
        if any(self._next_noun(number) in self.asked for number in kept):  # "a red coat" is no rival to "a black car"
            kept = {each for each in kept if mentions[each].has_letter or self._next_noun(each) in {"", *self.asked}}
        if len({mentions[number].letters for number in kept}) > 1 and not _ASKS_WHO.search(self.question):
            kept = {number for number in kept if mentions[number].has_letter}
        is_refused = cues.REFUSAL.search(self.reply.text)
        return [number for number in numbers if is_refused or number not in kept or not self._is_answered_by(number)]

    def _is_answered_by(self, number: int) -> bool:
        before, after = self.reply.before(number), self.reply.after(number)
        quoted = set(stems_of(self.reply.quoted[number]))
        if self.reply.mentions[number].has_letter:
            if quoted in self.options:
                return False  # the letter is also an option's text
            # A denial in another language would go unseen.
            return self.is_english or before[-1:] in ("", ":", ",") or self._is_asked(before.split()[::-1])
        if self._is_doubtful(quoted, after) or (cues.SEQUEL.match(after) and "first" not in self.asked):
            return False
        is_a_count = min(quoted).isdigit() and any(stem(word) in self.asked for word in after.split()[:3])
        is_a_label = "colo" in self.question or (min(quoted)[0].isdigit() and not "".join(quoted).isdigit())
        is_its_kind = is_a_label and before == " it is" and len(after.split()) < 3  # "it is a 4-4-2 diamond"
        if is_a_count or is_its_kind or len(quoted) >= _SENTENCE_LENGTH or self._is_asked(after.split()):
            return True
        is_a_clause = any(option & PRONOUNS and option - PRONOUNS < quoted for option in self.options)
        is_subject = not is_a_clause and after[1:2].isalpha() and bool(cues.CLAUSE_BEGINS.search(before))
        if is_subject or after.startswith((" 's", " %")):
            rest = _PLACED.fullmatch(after)
            return bool(rest and not cues.ALTERS_A_QUOTE.search(rest[1]) and f"{rest[2]} ?" in self.question)
        if _ASKS_WHO.search(self.question):
            return self._is_asked(before.split()[::-1]) and before.endswith((" by", " is", " was", " to", " :"))
        return self._is_asked(before.split()[::-1]) or not (self._next_noun(number) or self._is_said_otherwise(before))

    def _next_noun(self, number: int) -> str:
        """The stem of the word after a mention. Empty if the mention ends its phrase."""
        word = self.reply.after(number)[1:].partition(" ")[0]
        return stem(word) if word.isalnum() and word not in _SMALL_WORDS else ""

    def _is_asked(self, side: list[str]) -> bool:
        """Whether the nearest word of weight on one side of a mention is one of the question's."""
        return stem(next((word for word in side if word not in _SMALL_WORDS), "")) in self.asked

    def _is_an_aside(self, number: int) -> bool:
        """Whether the mention is about another time than the question is, or is only conceded."""
        before, after = self.reply.before(number), self.reply.after(number)
        times = cues.ASIDE.findall(cues.NEW_CLAIM.split(before)[-1].rpartition("@")[2])
        if {"first", "last"} & self.asked:
            times += cues.ORDER.findall(before.rpartition(",")[2])[-1:] or cues.ORDER.findall(after.split(",")[0])[:1]
        is_passed = _ASKS_FOR_THE_END.search(self.question) and cues.SEQUEL.match(after)
        return bool(is_passed or cues.CONCESSION.search(before)) or any(time not in self.question for time in times)

    def _is_doubtful(self, quoted: set[str], after: str) -> bool:
        is_among_numbers = min(quoted).isdigit() and len(quoted) < 3 and any(map(str.isdigit, self.said - self.asked))
        if is_among_numbers or quoted <= {"yes", "no"} or after.startswith((" no ", " nothing")):
            return True
        # "A winner off the forehand" may mean "forehand winner" rather than "forehand".
        return any(quoted < option and option - quoted <= self.said for option in self.options)

    def _is_said_otherwise(self, before: str) -> bool:
        """As in "the shirt is green, and the court is blue"."""
        subjects = re.findall(r"(\w+) is \w+(?= [,.]| and )", self.reply.text if before.endswith(" is") else before)
        return any(stem(subject) in self.asked for subject in subjects)
