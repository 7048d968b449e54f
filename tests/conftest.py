import os
import shutil
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

from avlm.config.environment import SETTING_VARIABLES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Tiny models gain nothing from a second thread, and on a busy machine they wait for it many times over.
os.environ.setdefault("OMP_NUM_THREADS", "1")

for _name in (*SETTING_VARIABLES, "INFERENCE_CONFIG", "AVLM_BASE_REPO_ROOT", "AVLM_INFERENCE_EXPLICIT_ENV_KEYS"):
    os.environ.pop(_name, None)


@pytest.fixture(scope="session")
def gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.backends.cudnn.allow_tf32 = False  # the oracle's convolutions
    return torch.device("cuda", 0)


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def device(request):
    import torch

    return request.getfixturevalue("gpu") if request.param == "gpu" else torch.device("cpu")


@pytest.fixture(scope="session")
def native(tmp_path_factory):
    from tests.support import tiny_omni

    return tiny_omni.save_native(tmp_path_factory.mktemp("native"))


@pytest.fixture(scope="session")
def processor():
    from tests.support import tiny_omni

    return tiny_omni.make_processor()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """What Megatron-Bridge really wrote for a tiny model; see tests/fixtures/README.md."""
    folder = tmp_path_factory.mktemp("omni-tiny")
    with tarfile.open(Path(__file__).parent / "fixtures/omni-tiny.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    weights = shutil.ignore_patterns("*.safetensors", "*.index.json")
    shutil.copytree(folder / "published", folder / "config-only", ignore=weights)
    return folder
