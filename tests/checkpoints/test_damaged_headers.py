"""A damaged index or header is refused within bounded memory, whatever sizes it claims."""

import os
import pickle
import random
import shutil
import struct
import tracemalloc
import zipfile
from contextlib import contextmanager, suppress

import pytest
import torch
from safetensors.torch import save_file

from avlm.checkpoints.hf_tensors import open_tensors
from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.checkpoints.megatron.index import METADATA, Chunk, Entry, Iteration, read_iteration
from avlm.checkpoints.megatron.inert_pickle import MAX_VALUE_BYTES
from avlm.errors import RefusedError
from tests.checkpoints.test_megatron import edit_metadata

HUGE = 1 << 28  # far past the bound, and not enough to harm the machine if the bound fails
CLAIMS = {
    "memo index": pickle.NONE + pickle.LONG_BINPUT + struct.pack("<I", HUGE // 16),
    "memo index as text": pickle.NONE + pickle.PUT + b"%d\n" % (HUGE // 16),
    "bytes": pickle.BINBYTES8 + struct.pack("<Q", HUGE),
    "bytearray": pickle.BYTEARRAY8 + struct.pack("<Q", HUGE),
    "string": pickle.BINUNICODE + struct.pack("<I", HUGE),
    "frame": pickle.FRAME + struct.pack("<Q", HUGE),
}


@contextmanager
def bounded_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2 * MAX_VALUE_BYTES
    finally:
        tracemalloc.stop()


@pytest.fixture
def iteration(tiny, tmp_path):
    return shutil.copytree(tiny / "megatron/b05_fsdp_lora_tp1ep2etp1/iter_0000000", tmp_path / "iteration")


@pytest.mark.parametrize("claim", CLAIMS)
@pytest.mark.parametrize("file_size", [100, 2 * HUGE])
def test_metadata_that_claims_a_huge_size(iteration, claim, file_size):
    (iteration / METADATA).write_bytes(b"\x80\x05" + CLAIMS[claim])
    os.truncate(iteration / METADATA, file_size)
    with bounded_memory(), pytest.raises(RefusedError, match=r"\.metadata is damaged"):
        read_iteration(iteration)


def test_metadata_whose_shape_is_not_numbers(iteration):
    def spoil(metadata):
        next(entry for entry in metadata.state_dict_metadata.values() if hasattr(entry, "size")).size = ("a", HUGE)

    edit_metadata(iteration, spoil)
    with bounded_memory(), pytest.raises(RefusedError, match=r"\.metadata is damaged"):
        open_chunks(read_iteration(iteration))


def test_metadata_with_random_bytes_changed(iteration):
    whole, draw = (iteration / METADATA).read_bytes(), random.Random(0)
    (iteration / "run_config.yaml").write_text("a: 1")
    with bounded_memory():
        for _ in range(int(os.environ.get("AVLM_DAMAGE_TRIALS", "40"))):
            damaged = bytearray(whole)
            damaged[draw.randrange(len(whole))] = draw.choice([draw.randrange(256), *b"rBX\x8d\x8e\x95\x96"])
            (iteration / METADATA).write_bytes(damaged)
            with suppress(RefusedError):
                open_chunks(read_iteration(iteration))


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_chunks_pickle_that_claims_a_huge_size(tmp_path, claim):
    with zipfile.ZipFile(path := tmp_path / "chunk", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x05" + CLAIMS[claim])
    entry = Entry((2,), "float32", [Chunk((0,), (2,), path, range(path.stat().st_size))])
    with bounded_memory(), pytest.raises(RefusedError, match="damaged where it holds w"):
        open_chunks(Iteration(tmp_path, {"w": entry}, {}, False))["w"].read()


def test_a_safetensors_header_that_claims_a_huge_size_or_odd_offsets(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", HUGE) + b"{")
    os.truncate(path, 2 * HUGE)
    with bounded_memory(), pytest.raises(RefusedError, match="damaged"):
        open_tensors([path])
    save_file({"w": torch.ones(2)}, path, {"DCP_SHARDING_INFO": '{"w": {"saved_offsets": ["0"]}}'})
    with pytest.raises(RefusedError, match="damaged"):
        open_tensors([path])
