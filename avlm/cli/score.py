from pathlib import Path
from typing import Annotated

import typer

FOLDER_VARIABLE = "INFERENCE_DIR"
Folder = Annotated[
    Path, typer.Argument(help="A folder that holds predictions.jsonl, or a sweep's.", envvar=FOLDER_VARIABLE)
]
Strict = Annotated[
    bool, typer.Option("--strict", help="Read only replies that begin like `(B) `, as the earlier tool did.")
]


def score(
    folder: Folder,
    baseline: Annotated[
        Path | None, typer.Option(help="Another run's folder, to compare with row by row.", metavar="DIR")
    ] = None,
    strict: Strict = False,
) -> None:
    """Score the multiple-choice rows, with 95% intervals, and write the scores and each row's letter to mcq/."""
    from avlm.evals.choices.score import score_folder

    score_folder(folder, strict, baseline)
