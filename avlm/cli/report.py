from pathlib import Path
from typing import Annotated

import typer

from avlm.cli.score import FOLDER_VARIABLE, Strict
from avlm.console import PlainConsole
from avlm.errors import RefusedError
from avlm.evals.report import DEFAULT_MAX_CLIPS

VideoRoot = Annotated[
    Path | None,
    typer.Option(help="Where the clips are, if they moved or the run didn't record it.", exists=True, file_okay=False),
]
MaxClips = Annotated[int, typer.Option(help="Show frames of at most this many clips.", metavar="N", min=0)]


def report(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(
            help="A sweep's folder, or runs', of which the first is compared with the others.",
            show_default=f"${FOLDER_VARIABLE}",
        ),
    ] = None,
    strict: Strict = False,
    video_root: VideoRoot = None,
    max_clips: MaxClips = DEFAULT_MAX_CLIPS,
) -> None:
    """Write report.html in the first folder: charts, and each row's answers beside the frames that the model saw."""
    from avlm.config.environment import variables
    from avlm.evals.report.page import write_report

    if not folders:  # the parser would split the variable at spaces
        if not (folder := variables.get(FOLDER_VARIABLE)):
            raise RefusedError(f"name a folder, or set {FOLDER_VARIABLE}")
        folders = [Path(folder)]
    PlainConsole().print(str(write_report(folders, strict, video_root, max_clips)))
