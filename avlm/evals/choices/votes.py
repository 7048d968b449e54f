"""A row's samples taken together: their mean accuracy, and the majority's vote."""

from collections import defaultdict
from typing import Any, NamedTuple

from avlm.evals.choices.grading import Grade, Standing, counted
from avlm.evals.choices.letters import plain_words
from avlm.evals.paired import Scored, estimate_score


class Vote(NamedTuple):
    """What most of a row's samples chose."""

    choice: str | None = None  # None if no sample could be read
    share: float = 0  # of all the row's samples
    is_right: bool = False


def vote_of(grade: Grade) -> Vote:
    """Of choices that tie, the one that was made first wins."""
    voters = defaultdict(list)
    for sample in grade.samples:
        if ballot := _ballot(sample):
            voters[ballot].append(sample)
    if not voters:
        return Vote()
    choice, most = max(voters.items(), key=lambda entry: len(entry[1]))
    return Vote(choice, len(most) / len(grade.samples), most[0].outcome == Standing.RIGHT)


def _ballot(sample: Grade) -> str | None:
    """A row that is graded by its words votes by them. Else its wrong samples would all be unread, and cast no vote."""
    if sample.truth.letter or sample.truth.problem:
        return sample.choice
    return None if sample.row.is_thinking else " ".join(plain_words(sample.row.answer))


def tally_samples(grades: list[Grade]) -> dict[str, Any] | None:
    kept = counted(grades)
    if not (each := max((len(grade.samples) for grade in kept), default=0)):
        return None
    # As one score from 0 to `each`, so that more samples don't pass for more rows.
    right = [Scored(grade.row, sum(one.outcome == Standing.RIGHT for one in grade.samples)) for grade in kept]
    mean, interval = estimate_score(right, (0, each))
    assert mean is not None
    votes = list(map(vote_of, kept))
    majority = estimate_score([Scored(grade.row, vote.is_right) for grade, vote in zip(kept, votes, strict=True)])
    return {
        "per_row": each,
        "mean_pct_correct": mean / each,
        "mean_ci95": interval and [end / each for end in interval],
        "vote_pct_correct": majority.mean,
        "vote_ci95": majority.interval,
        "num_without_vote": sum(vote.choice is None for vote in votes),
    }
