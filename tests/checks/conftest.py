import pytest
import typer
from typer.testing import CliRunner

from avlm.cli.check import check as check_command
from tests.driver.conftest import job  # noqa: F401


@pytest.fixture
def check(job):  # noqa: F811
    """Runs `avlm check` on the job in this process. A refusal is raised."""
    app = typer.Typer()
    app.command()(check_command)

    def run(*flags, **changes):
        settings = [f"--set={key}={value}" for key, value in (job | changes).items()]
        return CliRunner().invoke(app, [*flags, *settings], catch_exceptions=False)

    return run
