import shutil
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.checkpoints.helpers import IN_PROJ, low_rank, save_adapter
from tests.support import tiny_omni


@pytest.fixture(scope="package")
def original():
    """The model that `native` was saved from."""
    return tiny_omni.make_model()


@pytest.fixture(scope="package")
def published(native, tmp_path_factory):
    return tiny_omni.save_published(tmp_path_factory.mktemp("published") / "model", native)


@pytest.fixture(scope="package")
def automodel(tmp_path_factory):
    """What NeMo AutoModel really wrote for a tiny model; see tests/fixtures/README.md."""
    folder = tmp_path_factory.mktemp("automodel")
    with tarfile.open(Path(__file__).parents[1] / "fixtures/automodel.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "automodel"


@pytest.fixture
def own_copy(native, tmp_path):
    return shutil.copytree(native, tmp_path / "copy")


@pytest.fixture
def adapter(native, tmp_path):
    shape = load_file(native / "model.safetensors")[f"{IN_PROJ}.weight"].shape
    return save_adapter(tmp_path / "lora/epoch_0_step_9/model", {IN_PROJ: low_rank(shape)})
