"""Writes a base and its adapter as one folder that stock transformers loads."""

import shutil
from importlib import import_module
from pathlib import Path

import torch
from safetensors import SafetensorError

from avlm.config.part import spell_value
from avlm.config.spec import ModelSpec
from avlm.errors import RefusedError
from avlm.families.family import Family
from avlm.families.trained_frames import frames_to_export, write_frames
from avlm.runs.files import writing_to
from avlm.whole_folders import build_aside


def export_model(spec: ModelSpec, family: Family, output: Path) -> dict[str, str]:
    """The folder appears whole or not at all. Returns what was learnt from the checkpoint."""
    if family.exporter is None:
        raise RefusedError(f"{spec.cite('model_name')} is a plug-in or has no exporter, so it can't be saved")
    if spec.weights.trust_remote_code:
        raise RefusedError(f"{spec.cite('trust_remote_code')}, but an export runs on transformers' own code")
    if spec.weights.shown_like:
        raise RefusedError(f"an export has no use for {spec.cite('shown_like')}: it keeps what training recorded")
    output = output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise RefusedError(f"{output} already exists; give a new or empty folder as --output")
    sources = family.inspect(spec)
    frames = frames_to_export(spec, sources)
    spec = family.as_trained(spec, sources)
    dtype = None if spec.execution.dtype == "auto" else getattr(torch, spec.execution.dtype)
    with writing_to(output, "--output"), build_aside(output) as draft:
        try:
            details = import_module(family.exporter).write(spec, sources, dtype, draft)
        except SafetensorError as error:  # such as a full disk
            raise OSError(str(error)) from None
        write_frames(frames, draft / "config.json")
        for file in draft.glob("*.safetensors"):  # the library may write them for their owner alone
            shutil.copymode(draft / "config.json", file)
    return details | {key: spell_value(value) for key, value in frames.items()}
