from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from avlm.cli.options import takes_spec
from avlm.config.keys import as_key
from avlm.config.resolve import Override, resolve
from avlm.config.spec import ModelSpec
from avlm.console import say
from avlm.errors import RefusedError, RunError

# Any other is refused as a flag. In a file or a variable it is part of a run's settings, which an export takes whole.
_USED_KEYS = (
    "model_name", "model_path", "adapter_path", "hf_model_path", "allow_adapter_on_sft", "trust_remote_code",
    "vision_projector_activation", "audio_scale_input", "preprocessing", "dtype", "is_fsdp", "video_fps",
    "max_video_frames", "resize",
)  # fmt: skip


def _resolve(config: str | None, flags: list[Override]) -> ModelSpec:
    spec = resolve(ModelSpec, config, flags)
    if unused := [f"{key} {value} (from {source})" for key, value, source in flags if as_key(key) not in _USED_KEYS]:
        raise RefusedError(f"an export has no use for {', '.join(unused)}")
    return spec


@partial(takes_spec, resolve=_resolve)
def export(
    spec: ModelSpec,
    output: Annotated[Path, typer.Option(help="A new or empty folder.", metavar="DIR", show_default=False)],
) -> None:
    """Write a checkpoint and its adapter as one HF folder, in `dtype` if that is set and otherwise as stored."""
    for key in ("model_path", "adapter_path"):
        say(f"{key}: {spec.value(key) or 'none'}  [{spec.source(key)}]")
    try:
        from avlm.families.export import export_model
        from avlm.inference.common.models import find_family

        details = export_model(spec, find_family(spec), output)
    except KeyboardInterrupt:
        raise RunError("interrupted, and nothing was written") from None
    for label, value in (details | {"written to": output}).items():
        say(f"{label}: {value}")
