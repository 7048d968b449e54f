"""A reply as the cues see it, and what it may say of an option."""

from enum import IntEnum

from avlm.evals.choices.reading.mentions import Mention

_REACH = 40  # words to either side, so that the time stays linear in a reply without full stops
_SENTENCE_ENDS = frozenset(".!?\n")


class Stance(IntEnum):
    """What a reply says of an option. The last three are choices, each firmer than the one before."""

    DENIED = 0  # "it is not B"
    DISCUSSED = 1  # "had it gone long, B"
    POSSIBLE = 2  # "it could be B"
    ASSERTED = 3  # "the point ends with (B)"
    PICKED = 4  # "B fits best"
    STATED = 5  # "the answer is B", or a reply that opens with B


class Reply:
    """A reply's words in lower case, with each mention as one `@`. Mentions are known by their number."""

    def __init__(self, words: list[str], mentions: list[Mention], is_cut_off: bool) -> None:
        self.mentions, self.is_cut_off = mentions, is_cut_off
        self.quoted = [words[mention.start : mention.end] for mention in mentions]
        self.words: list[str] = []
        self.places: list[int] = []
        lowered, done = [word.lower().replace("@", "at") for word in words], 0
        for mention in mentions:
            self.words += lowered[done : mention.start]
            self.places.append(len(self.words))
            self.words.append("@")
            done = mention.end
        self.words += lowered[done:]
        self.text = _spaced(self.words)

    def before(self, number: int) -> str:
        """The sentence up to a mention. A line that ends with a colon, or is a title, runs on into the next."""
        words: list[str] = []
        for at in range(self.places[number] - 1, max(-1, self.places[number] - _REACH), -1):
            if self.words[at] == "\n" and self.words[at - 1] in (":", "is", "answer"):
                continue
            if self.words[at] in _SENTENCE_ENDS:
                break
            words.append(self.words[at])
        return _spaced(words[::-1])

    def after(self, number: int) -> str:
        """The rest of the sentence, with its question mark."""
        words = self.words[self.places[number] + 1 : self.places[number] + _REACH]
        end = next((at for at, word in enumerate(words) if word in _SENTENCE_ENDS), len(words))
        return _spaced(words[: end + 1] if words[end : end + 1] == ["?"] else words[:end])

    def between(self, first: int, second: int) -> str:
        """The text between two mentions. A number past the last stands for the reply's end."""
        end = self.places[second] if second < len(self.places) else None
        return _spaced(self.words[self.places[first] + 1 : end])

    def share_a_sentence(self, first: int, second: int) -> bool:
        start, end = self.places[first], self.places[second]
        return end - start < _REACH and _SENTENCE_ENDS.isdisjoint(self.words[start:end])

    def word_before(self, number: int) -> str:
        """The reply begins as if after a line break."""
        return self.words[self.places[number] - 1] if self.places[number] else "\n"


def _spaced(words: list[str]) -> str:
    return "".join(f" {word}" for word in words)
