"""What a reply says of each option that it mentions."""

import re
from collections.abc import Mapping

from avlm.evals.choices.reading import cues
from avlm.evals.choices.reading.mentions import Mention
from avlm.evals.choices.reading.remarks import Topic
from avlm.evals.choices.reading.reply import Reply, Stance
from avlm.evals.choices.reading.reviews import review_stances
from avlm.evals.choices.reading.words import stem


def find_stances(reply: Reply, options: Mapping[str, str], question: str) -> list[Stance]:
    reviewed = review_stances(reply)
    numbers = range(len(reply.mentions))
    stances = [reviewed[number] if number in reviewed else _in_its_sentence(reply, number) for number in numbers]
    if asked := cues.ASKS_FOR_THE_ODD_ONE.match(question):
        stances = [_odd_one_stance(reply, number, stance, asked) for number, stance in enumerate(stances)]
    if asserted := [number for number, stance in enumerate(stances) if stance == Stance.ASSERTED]:
        for number in Topic(reply, options, question).remarks_among(asserted):
            stances[number] = Stance.DISCUSSED
    return stances


def _in_its_sentence(reply: Reply, number: int) -> Stance:
    """Reasons against a choice are looked for first."""
    mention, before, after = reply.mentions[number], reply.before(number), reply.after(number)
    if (stance := _against(before, after)) is not None:
        return stance
    if reply.is_cut_off and not mention.has_letter and reply.places[number] == len(reply.words) - 1:
        return Stance.DISCUSSED  # "15" may have been going to be "150"
    if cues.STATED_BEFORE.search(before) and not cues.VERB.match(after):
        return Stance.STATED
    if cues.PICKED_AFTER.match(after) and (cues.CLAUSE_BEGINS.search(before) or not mention.is_faint):
        return Stance.POSSIBLE if cues.HALF_HEARTED.match(after) else Stance.PICKED
    if mention.is_subject or (mention.has_letter and cues.VERB.match(after)):
        return Stance.DISCUSSED
    if reply.places[number] == 0 and (stance := _as_first_words(reply)) is not None:
        return stance
    if not mention.has_letter and cues.TAKEN_BACK.search(after):
        return Stance.DISCUSSED
    if cues.PICKED_BEFORE.search(before) and (cues.PAUSE.match(after) or (mention.has_letter and not mention.is_faint)):
        return Stance.PICKED
    if reply.is_cut_off and reply.places[number] > 0:
        return Stance.DISCUSSED  # it was still describing
    if cues.PAUSE.match(after) and cues.FRESH_START.search(before) and not cues.REFUSAL.search(after):
        return Stance.PICKED
    return _in_passing(before, after, mention)


def _against(before: str, after: str) -> Stance | None:
    clause = cues.NEW_CLAUSE.split(before)[-1]
    if cues.ADDED_BEFORE.search(before):
        return Stance.POSSIBLE
    is_supposed = cues.SUPPOSED_BEFORE.search(cues.CONTRAST.split(before)[-1]) or cues.SUPPOSED_AFTER.match(after)
    if is_supposed or cues.CITED_BEFORE.search(clause):
        return Stance.DISCUSSED
    if cues.DENIED_BEFORE.search(cues.NEW_CLAIM.split(clause)[-1]) or cues.DENIED_AFTER.match(after):
        return Stance.DENIED
    if cues.POSSIBLE_BEFORE.search(clause) or cues.POSSIBLE_AFTER.match(after):
        return Stance.POSSIBLE
    return None


def _as_first_words(reply: Reply) -> Stance | None:
    mention, first_word, after = reply.mentions[0], reply.quoted[0][0], reply.after(0)
    if not mention.has_letter:
        return Stance.PICKED if cues.PAUSE.match(after) and not cues.REFUSAL.search(after) else None
    if first_word in ("a", "(a)") and not mention.has_words and after[1:2].isalpha():
        return Stance.DISCUSSED  # the first step of a working
    is_a_heading = mention.letters == {"A"} and (first_word == "Option" or after[:2] in (" :", " -"))
    if is_a_heading and (reply.is_cut_off or cues.BLAME.search(cues.NEW_CLAUSE.split(after[2:])[0])):
        return Stance.DISCUSSED  # the first item of a review
    if first_word == "A" and after.startswith(" :") and not mention.has_words:
        return Stance.DISCUSSED  # as in "Q: ... A: ..."
    if first_word == "Option" and not cues.PAUSE.match(after):
        return Stance.DISCUSSED
    is_a_gloss = mention.has_words and reply.quoted[0][-1].endswith(")")  # "Garlic (A) goes in first"
    return None if (mention.is_faint or is_a_gloss) and not cues.PAUSE.match(after) else Stance.STATED


def _in_passing(before: str, after: str, mention: Mention) -> Stance:
    """With no cue in its favour, a mention is spoilt by a doubt from further away."""
    claim = cues.NEW_CLAIM.split(before)[-1]
    if cues.DENIED_BEFORE.search(claim) or cues.POSSIBLE_BEFORE.search(claim) or " would " in f"{claim} ":
        return Stance.DISCUSSED
    if len(mention.letters) > 2:
        return Stance.DISCUSSED  # the options, restated
    if cues.OBLIQUE_BEFORE.search(before) and mention.has_letter and not mention.has_words:
        return Stance.DISCUSSED
    if (mention.has_letter or mention.is_faint) and before.endswith((" and", " and then")) and "@" in before:
        return Stance.POSSIBLE
    if mention.is_faint and (after or not cues.LEADS_TO_A_LETTER.search(before)):
        return Stance.DISCUSSED
    return Stance.ASSERTED


def _odd_one_stance(reply: Reply, number: int, stance: Stance, asked: re.Match[str]) -> Stance:
    """To "Which is NOT shown?", a denial is a choice and an assertion is none. `stance` is under another question."""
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
