"""Plans a pipeline for each run of a suite. None starts unless all can."""

from pathlib import Path
from typing import NamedTuple

from avlm.config.environment import base_folder, replaced
from avlm.console import about, say
from avlm.errors import RefusedError, by_cause
from avlm.launch.slurm.job import DEFAULT_LOGS_DIR, new_logs_dir
from avlm.workflow.folder import pipelines_in
from avlm.workflow.plan import Pipeline, plan_pipeline
from avlm.workflow.suite_file import Suite


class SuiteRun(NamedTuple):
    """A run that has passed its checks."""

    name: str
    variables: dict[str, str]
    pipeline: Pipeline


def logs_of(suite: Suite) -> Path:
    return base_folder() / DEFAULT_LOGS_DIR / "suites" / suite.name


def plan_suite(suite: Suite) -> list[SuiteRun]:
    runs, causes, said, owners = [], {}, set[str](), dict[Path, str]()
    for name, variables in suite.runs.items():
        logs = logs_of(suite) / name
        try:
            with about(name, said), replaced(variables):
                pipeline = plan_pipeline(new_logs_dir("run", logs))
            if (owner := owners.setdefault(pipeline.inference_dir.resolve(), name)) != name:
                raise RefusedError(f"it would share {pipeline.inference_dir} with {owner}")
            if not any(folder.live_record() for folder in pipelines_in(logs)):
                runs.append(SuiteRun(name, variables, pipeline))
            elif pipeline.job and pipeline.job.spec.common.output.resume:
                say(f"{name} is left out, as its pipeline is still running")
            else:
                raise RefusedError("its pipeline is still running; stop it, or set RESUME=1 to start only the others")
        except RefusedError as error:
            causes[name] = str(error)
    if causes:
        raise RefusedError(f"no run was started.\n{by_cause(causes)}")
    return runs
