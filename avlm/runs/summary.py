"""How a run ended."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Summary:
    predictions: Path  # predictions.jsonl, in the run folder
    rows: int
    answered: int
    failed: int
    truncated: int  # answers cut at max_new_tokens
    rows_per_second: float  # of this attempt, from the first clip to the merged files
    seconds: dict[str, float]  # by phase, on rank 0
