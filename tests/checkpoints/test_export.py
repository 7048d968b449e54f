import json
import os
import resource
import subprocess
import sys

import pytest
import torch
import transformers
import typer
from safetensors.torch import load_file
from typer.testing import CliRunner

from avlm.cli.export import export as export_command
from avlm.errors import ExitStatus, RefusedError, RunError
from avlm.families.omni import export as omni_export
from tests.checkpoints.helpers import (
    CLIP,
    assert_same_weights,
    edit_tensors,
    export_spec,
    fast_answers,
    fold,
    load,
    logit_gap,
    low_rank,
    save_adapter,
)
from tests.support import tiny_vlms
from tests.support.inputs import make_spec
from tests.support.tiny_omni import byte_tokenizer, omni, stock_inputs

ONLY_TRANSFORMERS = """
import json, sys
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained(sys.argv[1], trust_remote_code=False, dtype=torch.float32)
processor = AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=False)
frames, sound, metadata = torch.load(sys.argv[2])
question = [{"role": "user", "content": "<video>\\n<so_embedding>\\nWho served?"}]
text = processor.apply_chat_template(question, add_generation_prompt=True)
inputs = processor(text=text, videos=[frames.numpy()], audio=sound, video_metadata=[metadata], return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
assert "avlm" not in sys.modules
print(json.dumps(torch.cat(output.logits).tolist()))
"""


def export(output, **values):
    export_spec(make_spec(**values), output)
    return output


def stock_model(folder):
    model, report = omni.NemotronH_Omni_Reasoning_V3.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def test_a_fresh_process_with_only_transformers_answers_as_we_do(tiny, tmp_path):
    values = {
        "model_path": tiny / "megatron/b05_fsdp_base_tp2ep2etp1_dp2",
        "adapter_path": tiny / "megatron/b08_dist_loraall_tp2ep2etp1",
        "hf_model_path": tiny / "config-only",
    }
    app = typer.Typer()
    app.command()(export_command)
    flags = [f"--set={key}={value}" for key, value in {**values, "dtype": "float32"}.items()]
    CliRunner().invoke(app, [*flags, "--output", str(tmp_path / "out")], catch_exceptions=False)

    metadata = {"total_num_frames": len(CLIP.frames), "fps": CLIP.fps, "frames_indices": CLIP.frame_indices}
    torch.save([torch.from_numpy(CLIP.frames), torch.from_numpy(CLIP.sound), metadata], tmp_path / "clip.pt")
    command = [sys.executable, "-c", ONLY_TRANSFORMERS, "out", "clip.pt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr.decode()
    _, ours = fast_answers(load(**values))[0]
    torch.testing.assert_close(torch.tensor(json.loads(done.stdout)), ours, atol=1e-4, rtol=0)


def test_a_megatron_base_becomes_its_twin_name_for_name(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(omni_export, "SHARD_BYTES", 80_000)
    folder = export(
        tmp_path / "out", model_path=tiny / "megatron/b08_dist_base_tp2ep1etp2", hf_model_path=tiny / "config-only"
    )
    shards = [load_file(file) for file in folder.glob("*.safetensors")]

    assert len(shards) > 1
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    torch.testing.assert_close(tensors, load_file(tiny / "native/model.safetensors"), atol=0, rtol=0, check_dtype=False)
    assert_same_weights(stock_model(folder), stock_model(tiny / "native"))


@pytest.mark.parametrize("dtype, expected", [("auto", torch.float32), ("bf16", torch.bfloat16)])
def test_an_export_holds_what_a_run_in_its_dtype_holds(published, adapter, tmp_path, dtype, expected):
    (adapter / "processor_config.json").write_text('{"image_processor": {"video_target_num_patches": 36}}')
    values = {"model_path": published, "adapter_path": adapter, "dtype": dtype}
    folder, run = export(tmp_path / "out", **values), load(**values)

    stock = stock_model(folder)
    assert (stock.dtype, stock.video_pruning_rate, stock.generation_config.eos_token_id) == (expected, 0, 0)
    assert_same_weights(stock, run.model)
    assert transformers.AutoProcessor.from_pretrained(folder).image_processor.image_mean == (0.48, 0.46, 0.41)
    for processor in (transformers.AutoProcessor.from_pretrained(folder), load(folder).processor):
        torch.testing.assert_close(stock_inputs(processor, CLIP, "Who?"), stock_inputs(run.processor, CLIP, "Who?"))
    assert "auto_map" not in "".join(file.read_text() for file in folder.glob("*.json"))


def test_temporal_size_1_works_in_transformers_and_here_again(own_copy, tmp_path):
    run, folder = load(fold(own_copy)), export(tmp_path / "out", model_path=own_copy)
    stock, processor = stock_model(folder), transformers.AutoProcessor.from_pretrained(folder)

    assert logit_gap(fast_answers(run), stock, processor) < 1e-4
    embeddings = run.model.vision_model.embeddings
    embeddings.patch_projection.weight.copy_(embeddings.video_patch_projection.weight)  # all that an export loses
    assert_same_weights(load(folder).model, run.model)
    assert_same_weights(load(export(tmp_path / "again", model_path=folder)).model, run.model)


def test_another_video_model_keeps_an_adapter_on_its_tied_head(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SmolVLMConfig(
        text_config={"model_type": "llama", "vocab_size": 272, **sizes},
        vision_config=sizes,
        tie_word_embeddings=True,
        pad_token_id=0,
    )
    base = transformers.AutoModelForImageTextToText.from_config(config)
    base.save_pretrained(tmp_path / "base")
    transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(), byte_tokenizer(["<end>", "<image>"]), transformers.SmolVLMVideoProcessor()
    ).save_pretrained(tmp_path / "base")
    a, b = low_rank((272, 16))
    adapter = save_adapter(tmp_path / "lora", {"lm_head": (a, b)})
    folder = export(tmp_path / "out", model_name="hf_vlm", model_path=tmp_path / "base", adapter_path=adapter)

    merged = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert base.lm_head.weight is base.get_input_embeddings().weight
    torch.testing.assert_close(merged.lm_head.weight, base.lm_head.weight + 2 * b @ a)
    assert merged.get_input_embeddings().weight.equal(base.lm_head.weight)
    assert not merged.config.tie_word_embeddings


def test_hf_vlm_names_the_loader_for_the_published_layout(tiny, tmp_path):
    with pytest.raises(RefusedError, match="use model_name: nemotron_omni_hf"):
        export(tmp_path / "out", model_path=tiny / "published", model_name="hf_vlm")


@pytest.fixture
def stock(tmp_path):
    for part in tiny_vlms.make_qwen2_vl():
        part.save_pretrained(tmp_path / "stock")
    return {"model_name": "hf_vlm", "model_path": tmp_path / "stock"}


def test_a_full_disk_is_named_whichever_family_writes(native, stock, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for model in ({"model_path": native}, stock):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            with pytest.raises(RunError, match=f"can't write to {tmp_path}/out: .*File too large") as raised:
                export(tmp_path / "out", **model)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert raised.value.status == ExitStatus.CRASHED
        assert list(tmp_path.iterdir()) == [stock["model_path"]]


def test_damaged_weights_are_not_taken_for_a_failed_write(stock, tmp_path):
    os.truncate(stock["model_path"] / "model.safetensors", 1000)
    with pytest.raises(RefusedError, match=r"model\.safetensors is damaged or half written"):
        export(tmp_path / "out", **stock)


def test_a_refused_export_leaves_nothing_and_overwrites_nothing(own_copy, tmp_path):
    with pytest.raises(RefusedError, match="already exists"):
        export(own_copy, model_path=own_copy)
    with pytest.raises(RefusedError, match="can't be exported"):
        export(tmp_path / "out", model_path=own_copy, vision_projector_activation="relu")
    with pytest.raises(RefusedError, match="use model_name: nemotron_omni_hf"):
        export(tmp_path / "out", model_path=own_copy, model_name="hf_vlm")
    edit_tensors(own_copy / "model.safetensors", lambda tensors: tensors.pop("mlp1.0.weight"))
    with pytest.raises(RefusedError, match="nothing for"):
        export(tmp_path / "out", model_path=own_copy)
    assert list(tmp_path.iterdir()) == [own_copy]


@pytest.mark.parametrize("module", ["patch_projection", "video_patch_projection"])
def test_an_adapter_on_the_embedder_of_a_size_1_export_reaches_the_frames(own_copy, tmp_path, module):
    folder = export(tmp_path / "out", model_path=fold(own_copy))
    before = load(folder).model.vision_model.embeddings.video_patch_projection.weight
    a, b = low_rank(before.shape)
    adapter = save_adapter(tmp_path / "lora", {f"vision_model.embeddings.{module}": (a, b)})

    after = load(folder, adapter_path=adapter).model.vision_model.embeddings.video_patch_projection.weight
    torch.testing.assert_close(after, before + 2 * b @ a)
