from pathlib import Path
from typing import Annotated

import typer

from avlm.cli.report import MaxClips, VideoRoot
from avlm.cli.score import Strict
from avlm.console import say
from avlm.evals.report import DEFAULT_MAX_CLIPS


def compare(
    folders: Annotated[list[Path], typer.Argument(help="Several runs' folders, or one that holds them.")],
    by: Annotated[
        list[str] | None,
        typer.Option(
            help="Also split by a column, a field of the records or metadata.KEY. Repeatable.", metavar="FIELD"
        ),
    ] = None,
    strict: Strict = False,
    output_dir: Annotated[
        Path | None, typer.Option(help="Where the files go. Unset, it is the first folder.", metavar="DIR")
    ] = None,
    video_root: VideoRoot = None,
    max_clips: MaxClips = DEFAULT_MAX_CLIPS,
) -> None:
    """Name the best run on each eval set and those within noise of it, and write scores.csv and report.html."""
    from avlm.evals.compare import compare_folders

    say(f"report: {compare_folders(folders, strict, by or (), output_dir, video_root, max_clips)}")
