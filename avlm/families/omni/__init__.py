"""Nemotron Omni. This module needs no torch."""

from typing import TYPE_CHECKING

from avlm.config.parallelism import wants_split
from avlm.config.spec import AnySpec, ModelSpec
from avlm.errors import RefusedError
from avlm.families.family import Family
from avlm.families.omni.audio_scale import with_trained_audio_scale
from avlm.families.omni.projector import with_trained_projector
from avlm.families.sources import ModelSources, find_sources

if TYPE_CHECKING:
    from avlm.families.loaded import Placement


class _Omni(Family):
    def require_supported(self, spec: ModelSpec) -> None:
        super().require_supported(spec)
        if (key := wants_split(spec.execution)) and spec.execution.engine == "plain":
            raise RefusedError(f"{spec.cite(key)}: only engine fast or megatron can be split")
        if spec.weights.vision_projector_activation != "relu2" and spec.weights.trust_remote_code:
            raise RefusedError(f"{spec.cite('vision_projector_activation')} can't be applied to remote code")
        if spec.view.video_pruning_rate and (spec.execution.engine == "megatron" or spec.weights.trust_remote_code):
            other = spec.cite("engine" if spec.execution.engine == "megatron" else "trust_remote_code")
            raise RefusedError(f"{spec.cite('video_pruning_rate')} can't be applied with {other}; unset one of them")

    def inspect(self, spec: ModelSpec) -> ModelSources:
        return find_sources(spec, through_transformers=spec.weights.trust_remote_code)

    def as_trained(self, spec: AnySpec, sources: ModelSources) -> AnySpec:
        return with_trained_projector(with_trained_audio_scale(super().as_trained(spec, sources), sources), sources)

    def build(self, spec: ModelSpec, sources: ModelSources) -> dict[str, object]:
        build = super().build(spec, sources)
        if spec.execution.engine == "megatron" or spec.weights.trust_remote_code:  # their modules depend on these
            build["adapter"] = (sources.adapter, sources.extras.weights)
            build["vision projector"] = spec.weights.vision_projector_activation
        return build

    def arithmetic(self, spec: ModelSpec, sources: ModelSources, placement: "Placement") -> str | None:
        from avlm.families.omni.arithmetic import foresee

        return foresee(spec, sources, placement)


# The two names are the earlier tool's. Either loads the files of either training stack.
OMNI = _Omni(
    names=("nemotron_omni_hf", "nemotron_omni_mbridge"),
    loader=f"{__name__}.loader",
    exporter=f"{__name__}.export",
    abilities=("megatron", "split", "projector", "audio scale", "pruning"),
    model_types=("nemotron_h_omni", "NemotronH_Nano_Omni_Reasoning_V3"),  # native and published
)
