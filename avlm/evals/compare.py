"""Compares runs: prints the tables, and writes scores.csv and report.html."""

from collections.abc import Sequence
from pathlib import Path

from avlm.console import say
from avlm.errors import RunError
from avlm.evals.comparison.gather import gather
from avlm.evals.comparison.spreadsheet import write_scores
from avlm.evals.comparison.tables import print_comparison
from avlm.evals.report import DEFAULT_MAX_CLIPS
from avlm.evals.report.page import write_page
from avlm.runs.files import require_writable, writing_to
from avlm.runs.sweep import SCORES_CSV


def compare_folders(
    folders: Sequence[Path],
    strict: bool = False,
    by: Sequence[str] = (),
    output_dir: Path | None = None,
    video_root: Path | None = None,
    max_clips: int = DEFAULT_MAX_CLIPS,
) -> Path:
    """Each folder is a sweep's or a run's. Returns the path of the report."""
    if output_dir:
        require_writable(output_dir, "--output-dir")
    comparison = gather(folders, strict, by)
    print_comparison(comparison)  # first, for whoever may only read the folders
    folder = output_dir or folders[0]
    require_writable(folder, "--output-dir")
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    scores = write_scores(comparison, folder / SCORES_CSV)
    report = write_page(comparison, folder, video_root, max_clips)
    say(f"scores by the {comparison.rule} rule: {scores}")
    if not comparison.rankings:
        raise RunError(
            "there is no score to compare: no multiple-choice row has a usable ground_truth, and `avlm judge` has "
            f"scored no open-ended one. The answers are side by side in {report}"
        )
    return report
