"""Loads checkpoints as a run does, and writes them as the training stacks do."""

import json
import shutil
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from avlm.engine.jobs import Sampling
from avlm.families.export import export_model
from avlm.families.loaded import Placement
from avlm.inference.common.models import find_family
from tests.support.engines import LogitsLog, answer_all, hybrid_engine, make_job, omni_prompter
from tests.support.inputs import make_spec, noise_clip, question_row
from tests.support.tiny_omni import stock_inputs, stock_logits

CLIP = noise_clip(1, frames=4)
QUESTIONS = ["Who served?", "In or out?\n(A) in\n(B) out"]
IN_PROJ = "language_model.backbone.layers.0.mixer.in_proj"
VIDEO_EMBEDDER = "vision_model.radio_model.model.patch_generator.video_embedder.weight"


class Loaded(NamedTuple):
    model: Any
    processor: Any
    details: dict[str, str]


def family_of(spec):
    """A plug-in need not be installed."""
    return find_family(spec, in_this_python=False)


def find_sources(spec):
    return family_of(spec).inspect(spec)


def export_spec(spec, output):
    return export_model(spec, find_family(spec), output)


def trained_settings(model_path, continues_format_1=False, **values):
    """The settings and sources that a run gives its loader."""
    spec = make_spec(model_path=model_path, device="cpu", **values)
    spec = spec.with_format_1(continues_format_1)
    sources = find_sources(spec)
    return family_of(spec).as_trained(spec, sources), sources


def run_loader(model_path, **values):
    spec, sources = trained_settings(model_path, **values)
    dtype = torch.float32 if spec.execution.dtype == "auto" else getattr(torch, spec.execution.dtype)
    return find_family(spec).load(spec, sources, Placement(torch.device("cpu"), dtype))


def load(model_path, **values):
    loaded = run_loader(model_path, engine="plain", **values)
    return Loaded(loaded.start_engine()._model, loaded.prompter.processor, loaded.details)


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def fast_answers(loaded, clip=CLIP):
    """For each question: its tokens, and the fast engine's logits at each of them."""
    prompter, log = omni_prompter(loaded.model, loaded.processor), LogitsLog()
    rows = [question_row(index, question) for index, question in enumerate(QUESTIONS)]
    engine = hybrid_engine(loaded.model, prompter, observer=log)
    outcomes = answer_all(engine, [make_job(prompter, clip, rows, [4, 3], Sampling(4))])
    return [(outcomes[row.index].tokens, log.of(outcomes[row.index])) for row in rows]


def logit_gap(answers, oracle, processor, clip=CLIP):
    """The largest difference from the oracle's full forward pass, over every generated step."""
    return max(
        float((logits - stock_logits(oracle, stock_inputs(processor, clip, question), tokens)).abs().max())
        for question, (tokens, logits) in zip(QUESTIONS, answers, strict=True)
    )


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def copy_without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.index.json"))


def save_consolidated(step, source):
    shutil.copytree(source, step / "model/consolidated")
    return step


def save_rank_shards(step, native, ranks=3):
    """Rows are dealt out unevenly, so that some ranks hold nothing of a small tensor. Scalars are replicated."""
    copy_without_weights(native, step / "model/.hf_metadata")
    tensors = load_file(native / "model.safetensors")
    for rank in range(ranks):
        shard, offsets = {}, {}
        for name, tensor in tensors.items():
            share = -(-len(tensor) // ranks) if tensor.ndim else 0
            shard[name] = tensor[rank * share : (rank + 1) * share].clone() if tensor.ndim else tensor
            offsets[name] = [min(rank * share, len(tensor)), *[0] * (tensor.ndim - 1)] if tensor.ndim else []
        sharding = json.dumps({name: {"saved_offsets": start} for name, start in offsets.items()})
        path = step / f"model/shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(shard, path, {"DCP_SHARDING_INFO": sharding})
    return step


def fold(folder):
    """To temporal size 1: one frame then gives what it gave when shown twice."""
    edit_tensors(folder / "model.safetensors", lambda t: t.update({VIDEO_EMBEDDER: sum(t[VIDEO_EMBEDDER].chunk(2, 1))}))
    edit_json(folder / "config.json", lambda config: config.update(video_temporal_patch_size=1))
    edit_json(folder / "processor_config.json", lambda config: config.update(video_temporal_patch_dim=1))
    return folder


def low_rank(shape, rank=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [0.1 * torch.randn(size, generator=generator) for size in ((rank, shape[1]), (shape[0], rank))]


def save_adapter(folder, factors, **config):
    """As NeMo AutoModel writes one. `factors` holds A and B by module."""
    folder.mkdir(parents=True)
    tensors = {
        f"base_model.model.{module}.lora_{part}.weight": factor.contiguous()
        for module, pair in factors.items()
        for part, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": sorted(factors), **config}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
