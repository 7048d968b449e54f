"""Loads the same synthetic weights from safetensors and both Megatron formats, and fingerprints a full-size checkpoint.

    python benchmarks/load_speed.py [--folder DIR] [--repeats 5] [--cold] [--device cuda]

The model has the real one's widths, with fewer layers and experts. Each load has a process of its own.
"""

import argparse
import io
import json
import multiprocessing
import os
import pickle
import resource
import statistics
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any, cast

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import psutil
import stand_in
import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as dcp

from avlm.checkpoints.fingerprint import fingerprint
from avlm.checkpoints.model_files import ModelFiles
from avlm.checkpoints.weight_map import WeightMap
from avlm.config.layers import Override
from avlm.config.resolve import resolve_spec
from avlm.console import silence
from avlm.families.export import export_model
from avlm.families.loaded import Placement
from avlm.families.omni import OMNI
from avlm.families.omni import loader as omni_loader
from avlm.families.omni import names as omni_names
from avlm.families.omni import setup as omni_setup
from avlm.families.omni.model import empty_model

FORMATS = ("safetensors", "torch_dist", "fsdp_dtensor")
RANKS = 8
LAYERS = ["linear_attention", "moe", "linear_attention", "full_attention", "moe"]


def write_config(folder, experts, toy):
    stand_in.write_checkpoint(folder, stand_in.TOY_CONFIG if toy else stand_in.CONFIG)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"layers_block_type": LAYERS, "n_routed_experts": experts}
    config["vision_config"]["num_hidden_layers"] = 8
    config["audio_config"]["num_hidden_layers"] = 4
    (folder / "config.json").write_text(json.dumps(config))
    return omni_setup.build_config(folder)


def megatron_shapes(model):
    """By the keys of `torch_dist`, with Mamba's tensors still fused."""
    language, vision, patches = model.language_model, model.vision_model, model.vision_model.embeddings
    tensors = {
        "language_model.embedding.word_embeddings.weight": language.model.embeddings.weight,
        "language_model.decoder.final_norm.weight": language.model.norm_f.weight,
        "language_model.output_layer.weight": language.lm_head.weight,
        "vision_model.class_token": patches.cls_register_token,
        "vision_model.position_embeddings": patches.position_embedding,
        "vision_model.embedder.weight": patches.patch_projection.weight,
        "vision_model.video_embedder.weight": patches.video_patch_projection.weight,
        **model.audio_tower.state_dict(prefix="sound_model.encoder."),
    }
    for name, projector in (("vision", model.multi_modal_projector), ("sound", model.embed_audio)):
        tensors[f"{name}_projection.encoder.linear_fc1.layer_norm_weight"] = projector.layer_norm.weight
        tensors |= projector.linear_1.state_dict(prefix=f"{name}_projection.encoder.linear_fc1.")
        tensors |= projector.linear_2.state_dict(prefix=f"{name}_projection.encoder.linear_fc2.")
    for number, block in enumerate(language.model.layers):
        layer = layer_tensors(block.block_type, block.mixer, block.norm.weight)
        tensors |= {f"language_model.decoder.layers.{number}.{key}": tensor for key, tensor in layer.items()}
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}

    blocks, width = vision.config.num_hidden_layers, vision.config.hidden_size
    for module, outputs, inputs, has_norm in (
        ("self_attention.linear_qkv", 3 * width, width, True),
        ("self_attention.linear_proj", width, width, False),
        ("mlp.linear_fc1", 4 * width, width, True),
        ("mlp.linear_fc2", width, 4 * width, False),
    ):
        leaves = {"weight": (outputs, inputs), "bias": (outputs,)}
        leaves |= {"layer_norm_weight": (width,), "layer_norm_bias": (width,)} if has_norm else {}
        shapes |= {f"vision_model.decoder.layers.{module}.{leaf}": (blocks, *shape) for leaf, shape in leaves.items()}
    return shapes


def layer_tensors(kind, mixer, norm):
    if kind == "linear_attention":
        return {"mixer.in_proj.layer_norm_weight": norm, **mixer.state_dict(prefix="mixer.")}
    if kind == "full_attention":
        return {
            "self_attention.linear_qkv.layer_norm_weight": norm,
            "self_attention.linear_qkv.weight": torch.cat(
                [mixer.q_proj.weight, mixer.k_proj.weight, mixer.v_proj.weight]
            ),
            "self_attention.linear_proj.weight": mixer.o_proj.weight,
        }
    return {
        "pre_mlp_layernorm.weight": norm,
        "mlp.router.weight": mixer.gate.weight,
        "mlp.router.expert_bias": mixer.gate.e_score_correction_bias,
        "mlp.experts.experts.linear_fc1.weight": mixer.experts.up_proj,
        "mlp.experts.experts.linear_fc2.weight": mixer.experts.down_proj,
        "mlp.shared_experts.linear_fc1.weight": mixer.shared_experts.up_proj.weight,
        "mlp.shared_experts.linear_fc2.weight": mixer.shared_experts.down_proj.weight,
    }


def is_stacked(key):
    return ".experts.experts." in key or key.startswith("vision_model.decoder.layers.")


def as_torch_dist(key, tensor, text):
    """Keys, tensors and chunk shapes as under TP 2: Mamba in sections, and a chunk for each expert or block."""
    inner, state = text.mamba_num_heads * text.mamba_head_dim, text.n_groups * text.ssm_state_size
    parts = {key: tensor}
    if key.endswith(("in_proj.weight", "mixer.conv1d.weight", "mixer.conv1d.bias")):
        heights = {"x": inner, "B": state, "C": state}
        heights = {"z": inner, **heights, "dt": text.mamba_num_heads} if "in_proj" in key else heights
        parts = dict(zip((f"{key}.{name}" for name in heights), tensor.split(list(heights.values())), strict=True))
    for name, part in parts.items():
        chunk = [1, *part.shape[1:]] if is_stacked(key) else list(part.shape)
        if part.ndim == 2 + is_stacked(key) and ".experts." not in key:
            chunk[-1 if key.endswith(("fc2.weight", "linear_proj.weight", "out_proj.weight")) else -2] //= 2
        yield name, part, chunk


def as_fsdp_dtensor(key, tensor, text):
    """A key for each expert or block, and everything but the experts cut into each rank's rows."""
    parts = {key: tensor}
    if ".experts.experts." in key:
        parts = {f"{key.replace('.experts', '', 1)}{number}": part for number, part in enumerate(tensor)}
    elif is_stacked(key):
        parts = {key.replace(".layers.", f".layers.{number}."): part for number, part in enumerate(tensor)}
    for name, part in parts.items():
        rows = [-(-len(part) // (1 if ".experts." in key else RANKS))] if part.ndim else []
        yield f"model.module.{name}", part, [*rows, *part.shape[1:]]


def write_megatron(folder, shapes, text, lay_out):
    folder.mkdir(exist_ok=True)
    entries: dict[str, Any] = {}
    places, turn = {}, count()
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"__{rank}_0.distcp").open("wb")) for rank in range(RANKS)]
        laid_out = (part for name, shape in shapes.items() for part in lay_out(name, noise(name, shape), text))
        for key, tensor, chunk_shape in laid_out:
            chunks = [((), tensor)]
            for axis, size in enumerate(chunk_shape):
                chunks = [((*at, size * n), part) for at, t in chunks for n, part in enumerate(t.split(size, axis))]
            for offsets, chunk in chunks:
                file, blob = files[next(turn) % RANKS], io.BytesIO()
                torch.save(chunk.clone(memory_format=torch.contiguous_format), blob)
                places[dcp.MetadataIndex(key, offsets)] = filesystem._StorageInfo(
                    Path(file.name).name, file.tell(), file.write(blob.getbuffer())
                )
            listed = [dcp.ChunkStorageMetadata(torch.Size(offsets), chunk.shape) for offsets, chunk in chunks]
            entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), tensor.shape, listed)
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))
    (folder / "run_config.yaml").write_text("model: {tensor_model_parallel_size: 1}\n")  # the order of fused rows


def noise(key, shape):
    """Repeats with a prime period, which is much quicker than drawing every number."""
    period = torch.randn(100_003, generator=torch.Generator().manual_seed(zlib.crc32(key.encode()))).bfloat16()
    size = torch.Size(shape).numel()
    return period.repeat(-(-size // len(period)))[:size].view(shape)


def settings_for(folder, kind, device="cpu"):
    values = {"model_path": folder / kind, "hf_model_path": folder / "config", "data_path": os.devnull}
    values |= {"device": device, "dtype": "bfloat16", "engine": "plain"}
    return resolve_spec(None, [Override(key, value, "benchmark") for key, value in values.items()])


def write_checkpoints(folder, experts, toy):
    config = write_config(folder / "config", experts, toy)
    shapes = megatron_shapes(empty_model(config, 2, torch.bfloat16))
    write_megatron(folder / "torch_dist", shapes, config.text_config, as_torch_dist)
    write_megatron(folder / "fsdp_dtensor", shapes, config.text_config, as_fsdp_dtensor)
    export_model(settings_for(folder, "torch_dist"), OMNI, folder / "safetensors")


def measure_load(folder, kind, device):
    """Seconds, the model's bytes, host bytes beyond them, and a checksum."""
    silence()
    spec, aside = settings_for(folder, kind, device), []
    placement, build_processor = Placement(torch.device(device), torch.bfloat16), omni_setup.build_processor

    def timed_build_processor(*arguments):
        started = time.perf_counter()
        processor = build_processor(*arguments)
        aside.append(time.perf_counter() - started)
        return processor

    omni_setup.build_processor = timed_build_processor  # the same for every format, so it would flatter the ratio
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    loaded = omni_loader.load(spec, OMNI.inspect(spec), placement)
    seconds = time.perf_counter() - started - sum(aside)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    tensors = cast(Any, loaded.start_engine())._model.state_dict().values()
    size = sum(tensor.nbytes for tensor in tensors)
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).cpu().numpy(), checksum)
    return seconds, size, peak - before - size if device == "cpu" else peak - before, checksum


def measure_fingerprint(folder):
    """On sparse files with the full-size model's tensors, so it counts our work and not the disk's."""
    config = omni_setup.build_config(stand_in.write_checkpoint(folder / "full-size"))
    targets = WeightMap(empty_model(config, 2, torch.bfloat16), omni_names.model_names).targets
    files = [folder / f"full-size/{number}.safetensors" for number in range(17)]
    for number, path in enumerate(files):
        header, end = {}, 0
        for name, tensor in list(targets.items())[number :: len(files)]:
            header[name] = {
                "dtype": "BF16",
                "shape": tensor.shape,
                "data_offsets": [end, end := end + 2 * tensor.numel()],
            }
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + end)
    started = time.perf_counter()
    fingerprint(ModelFiles((folder / "full-size",), tuple(files)))
    seconds, size = time.perf_counter() - started, sum(path.stat().st_size for path in files)
    for path in files:
        path.unlink()
    return f"fingerprint of {size / 2**30:.1f} GiB in {len(targets):,} tensors (sparse files): {seconds:.2f} s"


def prepare_page_cache(folder, cold):
    for path in folder.iterdir():
        with path.open("rb") as file:
            if cold:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 20):
                pass


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--folder", type=Path, help="keeps the checkpoints, and reuses them; by default a temporary one"
    )
    parser.add_argument("--experts", type=int, default=32, help="in each of two layers; 32 makes 3.9 GB a format")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="drops the files from the page cache before each load")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--toy", action="store_true", help="tiny widths, to try this out")
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([omni_loader.__name__])
    with (
        tempfile.TemporaryDirectory() as temporary,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes,
    ):
        folder = (options.folder or Path(temporary)).resolve()
        if not (folder / "safetensors").exists():
            processes.submit(write_checkpoints, folder, options.experts, options.toy).result()
        runs: dict[str, list[Any]] = {kind: [] for kind in FORMATS}
        for repeat in range(options.repeats):
            for kind in FORMATS[repeat % 3 :] + FORMATS[: repeat % 3]:  # so that a busy spell hits all alike
                prepare_page_cache(folder / kind, options.cold)
                runs[kind].append(processes.submit(measure_load, folder, kind, options.device).result())
        print(processes.submit(measure_fingerprint, folder).result())

    if len({checksum for results in runs.values() for *_, checksum in results}) != 1:
        sys.exit("the formats gave different weights")
    baseline = statistics.median(seconds for seconds, *_ in runs["safetensors"])
    for kind, results in runs.items():
        seconds, sizes, extras, _ = zip(*results, strict=True)
        median = statistics.median(seconds)
        print(
            f"{kind:13} {sizes[0] / 1e9:.1f} GB in {median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
            f"{median / baseline:.2f} times safetensors, {max(extras) / 1e9:.2f} GB of host memory beyond the model"
        )


if __name__ == "__main__":
    main()
