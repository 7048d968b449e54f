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
) -> None:
    """Have a model score the open-ended rows from 1 to 10. The endpoint's key is read from CLIENT_API_KEY."""
    from importlib.util import find_spec

    if not config:
        raise RefusedError("there is no default judge; pass --config, a file that sets base_url and model")
    if missing := [name for name in ("openai", "tenacity", "aiolimiter") if find_spec(name) is None]:
        raise RefusedError(f"the judge needs {', '.join(missing)}; in avlm's checkout, run `pip install '.[judge]'`")
    from avlm.evals.judge.config import read_api_key
    from avlm.evals.judge.config_file import read_config
    from avlm.evals.judge.run import judge_folder

    if judge_folder(folder, read_config(config, max_llm_judge_samples), read_api_key()):
        raise typer.Exit(ExitStatus.FAILED_ROWS)
