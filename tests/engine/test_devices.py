import pytest
import torch

from avlm.engine.devices import inference

cudnn = torch.backends.cudnn


@pytest.fixture(autouse=True)
def torchs_default_afterwards():
    yield
    cudnn.allow_tf32 = True


def test_convolutions_keep_whole_float32_until_inference_ends():
    with inference():
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32


def test_the_calling_programs_own_precision_comes_back():
    cudnn.conv.fp32_precision = "ieee"
    with inference():
        assert not cudnn.allow_tf32
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
