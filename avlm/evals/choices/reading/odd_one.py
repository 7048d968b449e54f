"""A question that asks for the odd one out. To "Which is NOT shown?", a denial is a choice and an assertion is none."""

import re

from avlm.evals.choices.reading import cues
from avlm.evals.choices.reading.reply import Reply, Stance
from avlm.evals.choices.reading.words import stem


def odd_one_stance(reply: Reply, number: int, stance: Stance, asked: re.Match[str]) -> Stance:
    """What a mention means here, given the `stance` that it would have under another question."""
    before, after, has_letter = reply.before(number), reply.after(number), reply.mentions[number].has_letter
    echo = asked["word"] or rf"(?:not|never)(?: be)? {stem(asked['verb'])}\w*"
    lack = next((cue.pattern for cue in (cues.UNSEEN, cues.UNTRUE) if cue.search(asked[0])), echo)
    follows = re.match(rf"(?: (?:[:-]|is|are|was|were|does|do|did|can|only|one|that))* (?:{lack})", after)
    leads = re.search(rf" (?:{lack})(?:(?: \w+){{0,6}} (?:is|was)(?: :)?| any)?$", before)
    rest = after[follows.end() :] if follows else after
    is_whole = cues.WHOLLY.match(rest) or set(rest.split()[:3]) <= {"in", "on", *asked.string.split()}
    if (follows or leads) and is_whole and not (cues.QUALIFIED.search(before + after) or reply.is_cut_off):
        return Stance.STATED if cues.STATED_BEFORE.search(before) else Stance.PICKED
    is_affirmed = cues.SEEN_AFTER.match(after) or (lack == cues.UNTRUE.pattern and cues.TRUE_AFTER.match(after))
    is_pointed = stance == Stance.PICKED or re.search(r"(?<!which) (?:is|:)$", before)
    is_a_choice = stance == Stance.STATED or (is_pointed and has_letter) or (stance == Stance.PICKED and not after)
    return stance if stance < Stance.ASSERTED or (is_a_choice and not is_affirmed) else Stance.DISCUSSED
