import gc
import weakref

import numpy as np
import pytest
import torch

from avlm.engine import devices
from avlm.engine.devices import host_kept_free, inference

cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def torchs_defaults():
    before = cudnn.allow_tf32, matmul.allow_tf32  # the `gpu` fixture changes them for the whole session
    cudnn.allow_tf32, matmul.allow_tf32 = True, False
    yield
    cudnn.allow_tf32, matmul.allow_tf32 = before


def test_convolutions_keep_whole_float32_until_inference_ends():
    with inference():
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32


def test_the_calling_programs_own_precision_comes_back():
    cudnn.conv.fp32_precision = "ieee"
    with inference():
        assert not cudnn.allow_tf32
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")


@pytest.mark.parametrize(("flag", "value"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_products_keep_whole_float32_where_the_calling_program_does_not(flag, value):
    setattr(matmul, flag, value)
    with inference():
        assert (matmul.allow_tf32, matmul.fp32_precision) == (False, "ieee")
    assert getattr(matmul, flag) == value


def test_the_calling_program_gets_its_threads_and_its_collector_back_after_an_error():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    with pytest.raises(KeyError), host_kept_free(torch.device("cuda")):
        during = torch.get_num_threads(), gc.get_freeze_count() > 0
        raise KeyError
    after = torch.get_num_threads(), gc.get_freeze_count() > 0
    torch.set_num_threads(threads)
    assert (during, after) == ((1, True), (3, False))


def test_a_copier_that_is_slow_to_drop_its_work_does_not_keep_the_target_alive(monkeypatch):
    kept, submit = [], devices._COPIERS.submit
    monkeypatch.setattr(devices._COPIERS, "submit", lambda *work: kept.append(work) or submit(*work))
    memory, source = np.zeros((3, 4), np.uint8), torch.arange(12, dtype=torch.uint8).view(4, 3).T
    devices.copy_in_threads(torch.from_numpy(memory), source)
    assert (memory.tolist(), len(kept)) == (source.tolist(), 3)
    held = weakref.ref(memory)
    del memory
    assert held() is None


def test_torch_leaves_the_driver_its_room_while_an_engine_answers(gpu, monkeypatch):
    torch.cuda.empty_cache()
    monkeypatch.setattr(devices, "DRIVER_BYTES", 1 << 50)
    with devices.room_kept_for_the_driver(gpu), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 30, dtype=torch.uint8, device=gpu)
    assert len(torch.empty(1 << 30, dtype=torch.uint8, device=gpu)) == 1 << 30
