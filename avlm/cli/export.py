"""avlm export"""

import functools
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from avlm.cli.options import takes_spec
from avlm.config.spec import KEYS, RunSpec
from avlm.console import say
from avlm.errors import RefusedError, RunError

# Any other is refused as a flag. In a file or a variable it is part of a run's settings, which an export takes whole.
_USED_KEYS = (
    "model_name", "model_path", "adapter_path", "hf_model_path", "allow_adapter_on_sft", "trust_remote_code",
    "vision_projector_activation", "audio_scale_input", "preprocessing", "dtype", "is_fsdp", "video_fps",
    "max_video_frames", "resize",
)  # fmt: skip


@takes_spec
def _export(
    spec: RunSpec,
    output: Annotated[Path, typer.Option(help="A new or empty folder.", metavar="DIR", show_default=False)],
) -> None:
    """Write a checkpoint and its adapter as one HF folder, in `dtype` if that is set and otherwise as stored."""
    flags = [key for key in KEYS if spec.source(key).startswith("--") and str(spec.value(key)) != os.devnull]
    if unused := [key for key in flags if key not in _USED_KEYS]:
        raise RefusedError(f"an export has no use for {', '.join(map(spec.cite, unused))}")
    for key in ("model_path", "adapter_path"):
        say(f"{key}: {spec.value(key) or 'none'}  [{spec.source(key)}]")
    try:
        from avlm.families.export import export_model

        details = export_model(spec, output)
    except KeyboardInterrupt:
        raise RunError("interrupted, and nothing was written") from None
    for label, value in (details | {"written to": output}).items():
        say(f"{label}: {value}")


@functools.wraps(_export)
def export(data_path: list[str] | None, **flags: Any) -> None:
    _export(data_path=data_path or [os.devnull], **flags)  # a run's settings need data, and an export has none
