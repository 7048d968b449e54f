"""The scores that only some runs have: of samples, of options' probabilities and of thoughts."""

from collections.abc import Iterator, Mapping
from typing import Any

from avlm.evals.choices.confidence import BINS, belief_of, has_probabilities, tally_confidence
from avlm.evals.choices.grading import Grade
from avlm.evals.choices.votes import tally_samples, vote_of
from avlm.evals.figures import percent, print_line, print_table, share
from avlm.evals.intervals import Estimate
from avlm.evals.predictions import Predictions
from avlm.evals.samples import tally_thoughts

MEAN, VOTE, LIKELIEST = "mean over samples", "majority's vote", "likeliest letter"
VOTE_KEYS, BELIEF_KEYS = ("vote", "vote_share"), ("likeliest", "probability")


def tally_extras(predictions: Predictions, grades: list[Grade]) -> dict[str, Any]:
    """Keys of mcq_results.json."""
    tallies = {
        "samples": tally_samples(grades),
        "confidence": tally_confidence(grades),
        "thinking": tally_thoughts(row.record for row in predictions.rows),
    }
    return {key: tally for key, tally in tallies.items() if tally}


def row_extras(grade: Grade) -> dict[str, Any]:
    """Those of VOTE_KEYS and BELIEF_KEYS that the row's record gives."""
    found: dict[str, Any] = {}
    if grade.samples:
        vote = vote_of(grade)
        found |= {"vote": vote.choice, "vote_share": round(vote.share, 6)}
    if has_probabilities(grade.row):
        belief = belief_of(grade.row)
        found |= {"likeliest": belief and belief.likeliest, "probability": belief and belief.probability}
    return found


def other_accuracies(extras: Mapping[str, Any]) -> Iterator[tuple[str, Estimate]]:
    if samples := extras.get("samples"):
        yield MEAN, Estimate(samples["mean_pct_correct"], samples["mean_ci95"])
        yield VOTE, Estimate(samples["vote_pct_correct"], samples["vote_ci95"])
    if confidence := extras.get("confidence"):
        yield LIKELIEST, Estimate(confidence["pct_correct"], confidence["ci95"])


def _bin_line(part: Mapping[str, Any]) -> list[str]:
    edges = f"{part['low']:.1f} to {part['high']:.1f}"
    return [edges, f"{part['rows']:,}", percent(part["mean_probability"]), percent(part["pct_correct"])]


def print_extras(extras: Mapping[str, Any]) -> None:
    """All but the accuracies, which are lines of the main table."""
    if samples := extras.get("samples"):
        print_line(f"{samples['per_row']:,} samples a row; the table's other lines are of the first")
    if (confidence := extras.get("confidence")) and confidence["bins"]:
        lines = list(map(_bin_line, confidence["bins"]))
        print_table(["likeliest letter's probability", "rows", "mean", "accuracy"], [lines])
        print_line(
            f"on {confidence['num_with_probs']:,} rows: calibration error {share(confidence['calibration_error'])} "
            f"({BINS} bins), Brier score {share(confidence['brier'])}, "
            f"median choice_mass {share(confidence['median_choice_mass'])}"
        )
    if thinking := extras.get("thinking"):
        print_line(
            f"tokens in {thinking['num_thoughts']:,} thoughts: mean {thinking['mean_tokens']:,.0f}, median "
            f"{thinking['median_tokens']:,.0f}, most {thinking['max_tokens']:,}; "
            f"the budget shut {thinking['num_shut']:,}"
        )
