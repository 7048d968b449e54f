"""Writes a base and its adapter as one folder that stock transformers loads."""

import shutil
from pathlib import Path

import torch

from avlm.config.part import spell_value
from avlm.config.spec import RunSpec
from avlm.errors import RefusedError
from avlm.families.adapter_settings import use_processor_settings
from avlm.families.base import Placement
from avlm.families.omni import export as omni_export
from avlm.families.pretrained import load_pretrained, merge_adapter
from avlm.families.sources import ModelSources, find_sources
from avlm.families.stock.loader import read_setup
from avlm.families.trained_frames import frames_to_export, write_frames
from avlm.families.training import as_trained
from avlm.inference.common.models import BUILT_IN, find_loader
from avlm.whole_folders import build_aside


def export_model(spec: RunSpec, output: Path) -> dict[str, str]:
    """The folder appears whole or not at all. Returns what was learnt from the checkpoint."""
    if spec.weights.model_name not in BUILT_IN:
        find_loader(spec)  # names the loaders, if this is none
        raise RefusedError(f"{spec.cite('model_name')} is a plug-in, and only it knows how to save its model")
    if spec.weights.trust_remote_code:
        raise RefusedError(f"{spec.cite('trust_remote_code')}, but an export runs on transformers' own code")
    output = output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise RefusedError(f"{output} already exists; give a new or empty folder as --output")
    sources = find_sources(spec)
    frames = frames_to_export(spec, sources)
    spec = as_trained(spec, sources)
    dtype = None if spec.execution.dtype == "auto" else getattr(torch, spec.execution.dtype)
    write = _write_stock_model if spec.weights.model_name == "hf_vlm" else omni_export.write
    try:
        with build_aside(output) as draft:
            details = write(spec, sources, dtype, draft)
            write_frames(frames, draft / "config.json")
            for file in draft.glob("*.safetensors"):  # the library may write them for their owner alone
                shutil.copymode(draft / "config.json", file)
    except OSError as error:
        raise RefusedError(f"can't write {output}: {error.strerror or error}") from None
    return details | {key: spell_value(value) for key, value in frames.items()}


def _write_stock_model(spec: RunSpec, sources: ModelSources, dtype: torch.dtype | None, folder: Path) -> dict[str, str]:
    model_class, config, processor = read_setup(spec, sources, trust=False)
    sources.fit_to_adapter(processor)
    use_processor_settings(processor, sources)
    placement = Placement(torch.device("cpu"), dtype or config.dtype or torch.float32)
    model = load_pretrained(model_class, config, spec, sources, placement)
    details = {"dtype": placement.dtype_name}
    if sources.adapter:
        details |= merge_adapter(model, sources)
        head = model.get_output_embeddings()
        if head is not None and head.weight is not model.get_input_embeddings().weight:
            # Or a loader may tie them again, and lose what the adapter did to one of them.
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return details
