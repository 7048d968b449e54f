from contextlib import closing

import pytest

from avlm.workflow.link import link
from tests.evals.judge_server import JudgeServer
from tests.launch.site import Site
from tests.support.inputs import hf_row, write_rows
from tests.workflow.playbooks import write_default_judge, write_playbooks


@pytest.fixture
def judge():
    with closing(JudgeServer()) as server:
        yield server


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    write_rows(site.data, [hf_row("clip.mp4", "Who?", evaluation_type="mcq")])
    return site


@pytest.fixture
def top(site, judge):
    """The playbooks' checkout, linked to ours. Only that link tells the scripts which Python to use."""
    top = write_playbooks(site.folder / "playbooks")
    write_default_judge(top, judge.url)
    link(top)
    del site.variables["AVLM_PYTHON"]
    site.variables |= {"PYTHONPATH": str(top), "CLIENT_API_KEY": "a-secret-key", "PIPELINE_POLL_SECONDS": "0.2"}
    return top
