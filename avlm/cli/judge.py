from typing import Annotated

import typer

from avlm.cli.score import Folder
from avlm.errors import ExitStatus, RefusedError


def judge(
    folder: Folder,
    config: Annotated[
        str | None,
        typer.Option(help="A YAML or JSON file with base_url and model.", metavar="FILE", envvar="VLM_SCORER_CONFIG"),
    ] = None,
    max_llm_judge_samples: Annotated[
        int | None,
        typer.Option(
            help="Judge only the first N open-ended rows.", metavar="N", min=1, envvar="MAX_LLM_JUDGE_SAMPLES"
        ),
    ] = None,
    summary: Annotated[
        bool, typer.Option("--summary", help="Then have it write a page on recurring failures and doubtful scores.")
    ] = False,
) -> None:
    """Have a model score the open-ended rows from 1 to 10. The endpoint's key is read from CLIENT_API_KEY."""
    from avlm.evals.judge.config_file import prepare_judge

    if not config:
        raise RefusedError("there is no default judge; pass --config, a file that sets base_url and model")
    settings, api_key = prepare_judge(config, max_llm_judge_samples)
    from avlm.evals.judge.run import judge_folder
    from avlm.evals.judge.summary import summarize_folder

    failed_rows = judge_folder(folder, settings, api_key)
    if summary:
        summarize_folder(folder, settings, api_key)
    if failed_rows:
        raise typer.Exit(ExitStatus.FAILED_ROWS)
