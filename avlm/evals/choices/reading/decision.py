"""The options that a reply is left holding at its end, given its stance on each mention."""

from dataclasses import dataclass

from avlm.evals.choices.reading import cues
from avlm.evals.choices.reading.mentions import Mention
from avlm.evals.choices.reading.reply import Reply, Stance

# A letter weighs more than an option's words, which a description may use in passing.
_IN_PASSING, _POINTED, _FIRM, _FINAL = 1, 2, 3, 4
_WEIGHTS = {
    (Stance.ASSERTED, False): _IN_PASSING,
    (Stance.ASSERTED, True): _POINTED,
    (Stance.PICKED, False): _POINTED,
    (Stance.PICKED, True): _FIRM,
    (Stance.STATED, False): _FINAL,
    (Stance.STATED, True): _FINAL,
}


@dataclass
class _Choice:
    """What has been chosen so far. More than one letter means that it is contested."""

    letters: frozenset[str]
    weight: int
    number: int = 0  # of the mention that made it
    is_withdrawn: bool = False  # "wait, no"
    is_in_review: bool = False  # "actually", "let me check"
    has_turned: bool = False  # "however"

    def gives_way_to(self, mention: Mention, stance: Stance, weight: int) -> bool:
        if self.is_withdrawn or self.is_in_review:
            return stance >= Stance.PICKED or weight > self.weight or mention.letters == self.letters
        if stance == Stance.STATED and (self.has_turned or mention.letters < self.letters):
            return True
        return weight > self.weight

    def hear(self, mention: Mention, stance: Stance, weight: int, is_beside: bool) -> None:
        """Takes in a mention that doesn't replace the choice. `is_beside`: the two share a sentence."""
        is_weighty = mention.has_letter or self.weight < _FIRM
        is_a_rival = weight >= min(self.weight, _FIRM) or (weight and mention.has_letter and is_beside)
        if is_a_rival or (stance == Stance.POSSIBLE and is_weighty):
            self.letters |= mention.letters
        elif stance == Stance.DENIED and is_weighty and mention.letters & self.letters:
            self.is_withdrawn = True


def decide(reply: Reply, stances: list[Stance]) -> frozenset[str]:
    """Follows the reply from start to end, as a listener would."""
    choice = _Choice(frozenset(), 0)
    possible: set[str] = set()
    for number, (mention, stance) in enumerate(zip(reply.mentions, stances, strict=True)):
        weight = _WEIGHTS.get((stance, mention.has_letter), 0)
        if stance == Stance.POSSIBLE:
            possible |= mention.letters
        if weight and choice.gives_way_to(mention, stance, weight):
            choice = _Choice(mention.letters, max(weight, choice.weight), number)
        elif choice.letters:
            choice.hear(mention, stance, weight, is_beside=reply.share_a_sentence(choice.number, number))
        if choice.letters:
            text = reply.between(number, number + 1)
            choice.is_withdrawn |= bool(cues.RETRACTION.search(text))
            choice.is_in_review |= bool(cues.REVISION.search(text))
            choice.is_in_review |= reply.is_cut_off and reply.places[number] > 0 and bool(cues.HESITATION.search(text))
            choice.has_turned |= bool(cues.TURN.search(text))
    if choice.is_withdrawn or (choice.is_in_review and reply.is_cut_off):
        return frozenset()
    return choice.letters | possible if choice.weight == _IN_PASSING else choice.letters
