"""Picks the loader and starts the driver. As a script it takes the flags of `avlm run`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[3])  # the checkout, so that it needn't be installed
    from avlm.cli import run_as_driver

    run_as_driver()

from contextlib import ExitStack
from functools import partial

from avlm.checks.cells import open_job
from avlm.checks.preflight import Check
from avlm.config.environment import RankEnvironment
from avlm.driver.session import Session
from avlm.driver.team import Team
from avlm.families.loaded import Loader
from avlm.inference.common.models import find_family
from avlm.runs.job import JobSpec
from avlm.runs.summary import Summary


def run_inference(job: JobSpec, loader: Loader | None = None) -> Summary:
    """Runs as the one rank of this process. `loader` stands in for the one that `model_name` names."""
    team = Team(RankEnvironment.read())
    # Rank 0 speaks for all, and judges a resume only once it holds the folder's lock.
    leave_out: list[Check] = ["resume"] if team.leads else ["output", "rows", "resume"]

    def work() -> Summary | None:
        with ExitStack() as resources:
            check = partial(open_job, find_family=find_family, resources=resources, leave_out=leave_out)
            return Session(job, team, resources, check, loader).run()

    return team.run(work)
