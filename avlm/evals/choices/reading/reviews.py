"""A reply that goes through the options one by one. To head an item is no choice: the item's comment decides."""

import re

from avlm.evals.choices.reading import cues
from avlm.evals.choices.reading.reply import Reply, Stance


def review_stances(reply: Reply) -> dict[int, Stance]:
    """The stance of each mention that heads an item, by its number."""
    items = [number for number in range(len(reply.mentions)) if _is_a_heading(reply, number)]
    if len({reply.mentions[number].letters for number in items}) < 2:
        return {}
    if len(items) == 2 and cues.RETRACTION.search(reply.between(*items)):
        return {}
    if _opens_with_the_answer(reply, items[0], items[1]):
        items = items[1:]
    if len(items) > 2 and _starts_over(reply, items[-2], items[-1]) and not _has_comment(reply, items[-1]):
        items = items[:-1]  # the answer follows the list
    ends = [*items[1:], len(reply.mentions)]
    return {number: _by_comment(reply, number, end) for number, end in zip(items, ends, strict=True)}


def _is_a_heading(reply: Reply, number: int) -> bool:
    word, before, after = reply.word_before(number), reply.before(number), reply.after(number)
    if word not in ("\n", ".", "!", "?", ":", ";", "-"):
        return False
    if word in "-;" and after[:2] != " :":
        return False
    if word != "\n" and (cues.STATED_BEFORE.search(before) or cues.PICKED_BEFORE.search(before)):
        return False
    if reply.mentions[number].has_letter:
        return after[:2] in (" :", " -", " (") or not (cues.VERB.match(after) or cues.PICKED_AFTER.match(after))
    return word != ":" and after[:2] in ("", " :", " -", " ?")


def _opens_with_the_answer(reply: Reply, first: int, second: int) -> bool:
    """Whether the list only explains a choice that stands before it."""
    if reply.places[first] > 0 and not cues.STATED_BEFORE.search(reply.before(first)):
        return False
    is_commented = reply.after(first)[:2] in (" :", " -")
    if _starts_over(reply, first, second) and _has_comment(reply, second) and not is_commented:
        return True
    return bool(cues.OTHERS_FOLLOW.search(reply.between(first, second)))


def _starts_over(reply: Reply, first: int, second: int) -> bool:
    return min(reply.mentions[second].letters) <= min(reply.mentions[first].letters)


def _has_comment(reply: Reply, number: int) -> bool:
    return bool(reply.between(number, number + 1).strip(" .\n"))


def _by_comment(reply: Reply, number: int, next_item: int) -> Stance:
    comment = reply.between(number, next_item).lstrip(" .:?\n").partition("\n")[0]
    first_clause = re.split(r"(?<=\w) [,.;(-]|\b(?:because|since|as)\b", comment)[0]
    if reply.is_cut_off or cues.RESERVE.search(comment):
        return Stance.DISCUSSED
    if cues.PRAISE.search(first_clause) and not cues.BLAME.search(first_clause):
        return Stance.PICKED
    if cues.BLAME.search(comment):
        return Stance.DENIED
    return Stance.PICKED if cues.PRAISE.search(comment) and "@" not in comment else Stance.DISCUSSED
