"""A region of a weight is that part of the whole, and costs only its own bytes."""

import io
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avlm.checkpoints import stored
from avlm.checkpoints.edits import LowRank, Weight
from avlm.checkpoints.fill import Copy, fill
from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.checkpoints.megatron.index import Chunk, Entry, Iteration
from avlm.checkpoints.weight_map import WeightMap
from avlm.errors import RefusedError
from avlm.families.omni import names as omni_names
from avlm.families.omni.model import empty_model
from avlm.families.omni.setup import build_config
from avlm.families.omni.weights import plan_weights
from tests.checkpoints.helpers import find_sources, load, save_rank_shards
from tests.support.inputs import make_spec

BASES = ["published", "shards", "megatron/b08_dist_base_tp2ep1etp2", "megatron/b05_fsdp_base_tp2ep2etp1_dp2"]


@pytest.fixture(params=BASES)
def paths(request, tiny, tmp_path):
    base = save_rank_shards(tmp_path, tiny / "native") if request.param == "shards" else tiny / request.param
    return {"model_path": base, "hf_model_path": tiny / "config-only", "allow_adapter_on_sft": True}


def planned(**values):
    sources = find_sources(make_spec(**values))
    config = build_config(sources.config_folder)
    model = WeightMap(empty_model(config, 2, torch.float32), omni_names.model_names)
    weights = plan_weights(sources, config, model).weights
    return {name: weight for name, weight in weights.items() if name.startswith("language_model.")}


def middle(size):
    return slice(size // 3, size - size // 4)


def test_regions_of_merged_weights_equal_the_whole_models(tiny, paths, monkeypatch):
    paths["adapter_path"] = tiny / "megatron/b08_dist_loraexp_tp1ep2etp1"
    whole = WeightMap(load(**paths).model).targets
    monkeypatch.setattr(stored, "READ_BYTES", 300)
    copies = {}
    for name, weight in planned(**paths).items():
        region = tuple(map(middle, whole[name].shape))
        copies[name] = Copy(weight, torch.empty_like(whole[name][region]), region)
    fill(list(copies.values()))

    assert copies
    for name, (_, target, region) in copies.items():
        torch.testing.assert_close(target, whole[name][region], atol=1e-6, rtol=0)


def test_rows_outside_a_region_are_not_read(paths, monkeypatch):
    sizes, take = [], stored._scratch.take
    monkeypatch.setattr(stored._scratch, "take", lambda size: sizes.append(size) or take(size))
    weights = planned(**paths)
    assert weights
    for name, weight in weights.items():
        sizes.clear()
        assert weight.base[middle(weight.base.shape[0])].read().nbytes == sum(sizes), name


@given(st.slices(7), st.slices(5), st.booleans(), st.booleans())
def test_a_region_of_any_update_is_that_part_of_the_whole(rows, columns, transposed, dora):
    torch.manual_seed(0)
    region, base = (slice(rows.start, rows.stop), slice(columns.start, columns.stop)), torch.randn(7, 5)
    outputs, inputs = (5, 7) if transposed else (7, 5)
    magnitude = torch.rand(outputs) if dora else None
    weight = Weight(base, LowRank(torch.randn(2, inputs), torch.randn(outputs, 2), 1.5, magnitude, transposed))
    whole, part = torch.empty(7, 5), torch.empty_like(base[region])
    weight.copy_to(whole)
    weight.copy_to(part, region)
    torch.testing.assert_close(part, whole[region])


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_any_tiling_of_chunks_assembles_the_tensor_and_a_lost_chunk_is_refused(tmp_path_factory, shape, data):
    whole = torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)
    cuts = [sorted({0, size} | data.draw(st.sets(st.integers(0, size), max_size=2))) for size in shape]
    path, saved, chunks = tmp_path_factory.getbasetemp() / "__0_0.distcp", b"", []
    for spans in data.draw(st.permutations(list(itertools.product(*map(itertools.pairwise, cuts))))):
        part = whole[tuple(slice(*span) for span in spans)]  # a view is saved with all its storage, and its strides
        torch.save(part.clone() if data.draw(st.booleans()) else part, archive := io.BytesIO())
        start, saved = len(saved), saved + archive.getvalue()
        chunks.append(Chunk(tuple(first for first, _ in spans), tuple(part.shape), path, range(start, len(saved))))
    path.write_bytes(saved)

    def assemble(chunks):
        return open_chunks(Iteration(path.parent, {"w": Entry(tuple(shape), "float32", chunks)}, {}, False))["w"]

    region = tuple(slice(data.draw(st.integers(0, size - 1)), size) for size in shape)
    assert assemble(chunks).read().equal(whole)
    assert assemble(chunks)[region].read().equal(whole[region])
    with pytest.raises(RefusedError, match="don't cover w exactly once"):
        assemble(chunks[1:])


@pytest.mark.parametrize("rows", [[(0, 3), (2, 1)], [(0, 2), (3, 2)], [(-1, 2), (2, 2)], [(1, 4)], []], ids=str)
def test_shards_that_overlap_or_stick_out_are_refused(rows):
    shards = [stored.Piece((start, 0), (height, 2), None, (0, 0)) for start, height in rows]
    with pytest.raises(RefusedError, match="don't cover w exactly once"):
        stored.from_shards("w", (4, 2), torch.float32, shards)
