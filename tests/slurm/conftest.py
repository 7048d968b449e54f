import subprocess
from pathlib import Path

import pytest

from tests.launch.site import Site
from tests.slurm.cluster import running_cluster, why_slurm_cannot_run


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    if reason := why_slurm_cannot_run():
        pytest.skip(reason)
    with running_cluster(tmp_path_factory.mktemp("slurm")) as running:
        yield running


@pytest.fixture
def site(cluster, tmp_path):
    yield Site(tmp_path, **cluster.variables)
    cluster.clear()


@pytest.fixture
def pyxis(cluster, tmp_path):
    library = tmp_path / "pyxis_stub.so"
    try:
        source = Path(__file__).with_name("pyxis_stub.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a C compiler and Slurm's headers (apt-get install gcc libc6-dev libslurm-dev)")
    with cluster.with_plugin(library):
        yield
