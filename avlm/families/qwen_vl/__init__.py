"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL. This module needs no torch."""

from avlm.config.spec import ModelSpec
from avlm.errors import RefusedError
from avlm.families.family import Family, model_type_of
from avlm.families.sources import ModelSources
from avlm.families.stock import STOCK


class _QwenVl(Family):
    def require_supported(self, spec: ModelSpec) -> None:
        super().require_supported(spec)
        if spec.weights.trust_remote_code:  # other code may place its tokens otherwise
            raise RefusedError(f"{spec.cite('trust_remote_code')} needs model_name hf_vlm, not {self.names[0]}")

    def inspect(self, spec: ModelSpec) -> ModelSources:
        sources = super().inspect(spec)
        if (kind := model_type_of(sources)) not in self.model_types:
            known = ", ".join(self.model_types)
            raise RefusedError(f"{spec.cite('model_path')} is a {kind} model, none of {known}; try model_name: hf_vlm")
        return sources


QWEN_VL = _QwenVl(
    names=("qwen_vl",),
    loader=f"{__name__}.loader",
    exporter=STOCK.exporter,
    abilities=STOCK.abilities,
    model_types=("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
    is_only_faster=True,
)
