"""Every place and layout that HF weights come in gives the saved model, or a refusal that names the cause."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from avlm.errors import RefusedError
from avlm.media.clip import Clip
from tests.checkpoints.helpers import (
    CLIP,
    IN_PROJ,
    assert_same_weights,
    copy_without_weights,
    edit_json,
    edit_tensors,
    fast_answers,
    fold,
    load,
    logit_gap,
    save_consolidated,
    save_rank_shards,
)
from tests.support import tiny_vlms
from tests.support.tiny_omni import PATCHES, make_model, make_processor, stock_inputs

EXPERT = "language_model.backbone.layers.1.mixer.experts.4.up_proj.weight"


@pytest.mark.parametrize("layout", ["native", "published"])
def test_both_layouts_give_the_saved_model(request, original, processor, layout):
    loaded = load(request.getfixturevalue(layout))

    assert_same_weights(loaded.model, original)
    assert loaded.model.video_pruning_rate == 0
    assert logit_gap(fast_answers(loaded), original, processor) < 1e-4


def test_transformers_own_names_with_stacked_experts(own_copy, original):
    save_file(original.state_dict(), own_copy / "model.safetensors")
    assert_same_weights(load(own_copy).model, original)


def test_a_hub_id_is_read_from_the_cache_offline(published, original, tmp_path, monkeypatch):
    repository, revision = tmp_path / "models--acme--omni", "a" * 40
    shutil.copytree(published, repository / "blobs")
    (repository / "snapshots" / revision).mkdir(parents=True)
    for blob in (repository / "blobs").iterdir():
        (repository / "snapshots" / revision / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("LOCAL_FILES_ONLY", "1")

    assert_same_weights(load("acme/omni").model, original)
    with pytest.raises(RefusedError, match="hf download acme/absent"):
        load("acme/absent")


@pytest.mark.parametrize("save", [save_consolidated, save_rank_shards])
@pytest.mark.parametrize("level", ["epoch_0_step_9", "epoch_0_step_9/model", "LATEST", "LATEST.txt"])
def test_training_steps_and_their_root(native, original, tmp_path, save, level):
    save(tmp_path / "epoch_0_step_9", native)
    (tmp_path / "epoch_0_step_19/model").mkdir(parents=True)  # still being written
    if level == "LATEST":
        (tmp_path / level).symlink_to("epoch_0_step_9")
    elif level == "LATEST.txt":
        (tmp_path / level).write_text("epoch_0_step_9\n")

    assert_same_weights(load(tmp_path if "LATEST" in level else tmp_path / level).model, original)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_shards_from_torchs_own_writer(native, original, tmp_path):
    copy_without_weights(native, tmp_path / "model/.hf_metadata")
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "model"), save_distributed=True)
    dcp.save(load_file(native / "model.safetensors"), storage_writer=writer, no_dist=True)
    assert_same_weights(load(tmp_path).model, original)


def test_shards_serve_while_consolidation_is_unfinished(native, original, tmp_path):
    save_rank_shards(tmp_path, native)
    copy_without_weights(native, tmp_path / "model/consolidated")
    (tmp_path / "model/consolidated/model.safetensors").write_bytes(b"half")
    assert_same_weights(load(tmp_path).model, original)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_missing_rank_is_refused(native, tmp_path, rank):
    next(save_rank_shards(tmp_path, native).glob(f"model/shard-0000{rank}-*")).unlink()
    with pytest.raises(RefusedError, match=r"don't cover \S+ exactly once|\S+ has the shape"):
        load(tmp_path)


def test_a_root_without_a_usable_latest_is_refused(native, tmp_path):
    save_consolidated(tmp_path / "epoch_0_step_9", native)
    with pytest.raises(RefusedError, match="point at one of its steps: epoch_0_step_9"):
        load(tmp_path)
    (tmp_path / "LATEST").symlink_to("epoch_0_step_19")
    with pytest.raises(RefusedError, match="epoch_0_step_19, which does not exist"):
        load(tmp_path)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda tensors: tensors.update({"mlp1.9.weight": torch.ones(2)}), r"no place for .*mlp1\.9\.weight"),
        (lambda tensors: tensors.pop(EXPERT), r"nothing for .*layers\.1\.mixer\.experts\.4\.up_proj"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT].T}), rf"{EXPERT} has the shape \[32, 24\]"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT][:1]}), rf"{EXPERT} has the shape \[1, 32\]"),
        (lambda tensors: tensors.update({EXPERT.replace("backbone", "model"): tensors[EXPERT] + 1}), "twice"),
    ],
    ids=["stray", "missing", "transposed", "broadcastable", "twice"],
)
def test_a_tensor_that_does_not_fit_is_named(own_copy, change, message):
    edit_tensors(own_copy / "model.safetensors", change)
    with pytest.raises(RefusedError, match=message):
        load(own_copy)


def test_a_cut_or_missing_file_is_named(published, tmp_path):
    shard = shutil.copytree(published, tmp_path / "copy") / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(RefusedError, match=f"{shard.name} is damaged or half written"):
        load(shard.parent)
    shard.unlink()
    with pytest.raises(RefusedError, match=f"lacks {shard.name}"):
        load(shard.parent)


def test_hf_model_path_supplies_only_what_is_lacking(native, original, processor, tmp_path):
    base, bare = copy_without_weights(native, tmp_path / "base"), tmp_path / "bare"
    bare.mkdir()
    shutil.copy(native / "model.safetensors", bare)
    with pytest.raises(RefusedError, match=r"no config\.json; set hf_model_path"):
        load(bare)
    assert logit_gap(fast_answers(load(bare, hf_model_path=base)), original, processor) < 1e-4

    make_processor(patches=36).save_pretrained(bare)
    assert load(bare, hf_model_path=base).processor.video_processor.video_target_num_patches == 36
    assert_same_weights(load(native, hf_model_path="/not/needed").model, original)


def test_the_patch_budget_is_the_adapters_or_else_the_checkpoints(own_copy, adapter):
    def prompt_length(processor):
        return stock_inputs(processor, CLIP, "Who?")["input_ids"].shape[1]

    lengths = {patches: prompt_length(make_processor(patches)) for patches in (PATCHES, 36, 64)}
    assert len(set(lengths.values())) == 3
    edit_json(own_copy / "processor_config.json", lambda c: c["image_processor"].update(video_target_num_patches=36))
    assert prompt_length(load(own_copy, adapter_path=adapter).processor) == lengths[36]

    (adapter / "processor_config.json").write_text(json.dumps({"image_processor": {"video_target_num_patches": 64}}))
    assert prompt_length(load(own_copy, adapter_path=adapter).processor) == lengths[64]


def test_a_folded_checkpoint_sees_a_frame_as_its_source_sees_it_twice(own_copy, original):
    loaded, single_frames = load(fold(own_copy)), make_processor()
    single_frames.video_temporal_patch_dim = 1

    def shown_twice(pixel_values_videos, **inputs):
        return original(pixel_values_videos=pixel_values_videos.repeat(1, 1, 2, 1, 1), **inputs)

    shown_twice.device = original.device
    clip = Clip(CLIP.frames[:3], CLIP.frame_indices[:3], CLIP.fps, CLIP.sound)
    assert loaded.details["temporal size"] == "1"
    assert logit_gap(fast_answers(loaded, clip), shown_twice, single_frames, clip) < 1e-4


def test_an_adapter_of_another_temporal_size_is_refused(native, own_copy, adapter):
    (adapter / "processor_config.json").write_text(json.dumps({"video_temporal_patch_dim": 1}))
    with pytest.raises(RefusedError, match="trained with temporal size 1, but the model has 2"):
        load(native, adapter_path=adapter)
    assert load(fold(own_copy), adapter_path=adapter).details["adapter"] == "merged into 1 tensors"


@pytest.mark.parametrize("form", ["step", "shards", "inner folder", "link"])
def test_an_adapter_on_sft_is_refused_by_layout(native, adapter, tmp_path, form):
    path = (save_rank_shards if form == "shards" else save_consolidated)(tmp_path / "renamed", native)
    if form == "inner folder":
        path /= "model/consolidated"
    elif form == "link":
        (tmp_path / "base").symlink_to(path / "model/consolidated")
        path = tmp_path / "base"

    with pytest.raises(RefusedError, match="is an SFT checkpoint"):
        load(path, adapter_path=adapter)
    assert "adapter" in load(path, adapter_path=adapter, allow_adapter_on_sft=True).details


def test_a_base_that_is_named_like_sft_takes_an_adapter(native, adapter, tmp_path):
    base = shutil.copytree(native, tmp_path / "epoch_0_step_9_consolidated_sft")
    changed = load(base, adapter_path=adapter).model.get_parameter(f"{IN_PROJ}.weight".replace("backbone", "model"))
    assert not changed.equal(load_file(native / "model.safetensors")[f"{IN_PROJ}.weight"])


def test_swapped_paths_are_refused(native, adapter):
    with pytest.raises(RefusedError, match="is a LoRA adapter; give it as adapter_path"):
        load(adapter.parent)
    with pytest.raises(RefusedError, match=r"found no adapter_config\.json"):
        load(native, adapter_path=native)


def test_a_tokenizer_of_another_model_is_refused(own_copy):
    edit_json(own_copy / "config.json", lambda config: config.update(image_token_id=9))
    with pytest.raises(RefusedError, match="image_token_id is 9"):
        load(own_copy)


def test_bfloat16_keeps_the_router_in_float32_as_transformers_does(native):
    stock = type(make_model()).from_pretrained(native, dtype=torch.bfloat16)
    assert_same_weights(load(native, dtype="bfloat16").model, stock)


def test_transformers_fetches_no_kernels_which_an_offline_gpu_could_not(tmp_path):
    folder = tiny_vlms.save(tmp_path / "model", *tiny_vlms.make_smolvlm())
    assert not load(folder, model_name="hf_vlm").model.use_kernels
