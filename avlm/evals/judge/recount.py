"""Makes llm_judge_results.json from the saved verdicts, without asking anything."""

from pathlib import Path

from avlm.console import say
from avlm.evals.cells import for_each_run
from avlm.evals.judge.results import SUMMARY
from avlm.evals.judge.table import print_scores
from avlm.evals.judge.verdict_file import VerdictFile
from avlm.evals.outputs import as_json


def recount_folder(folder: Path) -> None:
    """Recounts a run, or each cell of a sweep."""
    for_each_run(folder, _recount_run)


def _recount_run(folder: Path) -> None:
    verdicts = VerdictFile.read(folder)
    path = verdicts.write(SUMMARY, as_json(verdicts.results, indent=2))
    print_scores(verdicts.results, verdicts.predictions)
    say(f"scores: {path}")
