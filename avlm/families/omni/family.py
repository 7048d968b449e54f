"""Nemotron Omni as the table of loaders knows it. Needs no torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from avlm.config.parallelism import wants_split
from avlm.config.spec import AnySpec, ModelSpec
from avlm.errors import RefusedError
from avlm.families.family import Family
from avlm.families.omni.audio_scale import with_trained_audio_scale
from avlm.families.omni.projector import with_trained_projector
from avlm.families.sources import ModelSources, find_sources

if TYPE_CHECKING:
    import torch

    from avlm.families.loaded import LoadedModel, Placement


class Omni(Family):
    """Nemotron Omni, from either training stack's files. Its two names are the earlier tool's, and load alike."""

    names = ("nemotron_omni_hf", "nemotron_omni_mbridge")

    def require_supported(self, spec: ModelSpec) -> None:
        if (key := wants_split(spec.execution)) and spec.execution.engine == "plain":
            raise RefusedError(f"{spec.cite(key)}: only Nemotron Omni on engine fast or megatron can be split")
        if spec.weights.vision_projector_activation != "relu2" and spec.weights.trust_remote_code:
            raise RefusedError(f"{spec.cite('vision_projector_activation')} is for Nemotron Omni without remote code")

    def inspect(self, spec: ModelSpec) -> ModelSources:
        return find_sources(spec, through_transformers=spec.weights.trust_remote_code)

    def as_trained(self, spec: AnySpec, sources: ModelSources) -> AnySpec:
        return with_trained_projector(with_trained_audio_scale(super().as_trained(spec, sources), sources), sources)

    def load(self, spec: ModelSpec, sources: ModelSources, placement: "Placement") -> "LoadedModel":
        if spec.execution.engine == "megatron":
            from avlm.families.omni.bridge.loader import load
        else:
            from avlm.families.omni.loader import load

        return load(spec, sources, placement)

    def export(
        self, spec: ModelSpec, sources: ModelSources, dtype: "torch.dtype | None", folder: Path
    ) -> dict[str, str]:
        from avlm.families.omni.export import write

        return write(spec, sources, dtype, folder)
