"""The judge's account of recurring failures and doubtful scores. The model writes text, and we write the page."""

from avlm.evals.judge.summary.run import summarize_folder

__all__ = ["summarize_folder"]
