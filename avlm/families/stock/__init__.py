"""Any video model that transformers or a plug-in loads. This module needs no torch."""

from avlm.config.spec import ModelSpec, RunSpec
from avlm.families.family import Family
from avlm.families.sources import ModelSources, find_foreign_sources

ENTRY_POINT_GROUP = "avlm.loaders"


class _PlugIn(Family):
    def inspect(self, spec: ModelSpec) -> ModelSources:
        return find_foreign_sources(spec, spec.run_dir if isinstance(spec, RunSpec) else None)


STOCK = Family(("hf_vlm",), loader=f"{__name__}.loader", exporter=f"{__name__}.loader")
PLUG_IN = _PlugIn((), loader=STOCK.loader, exporter=None, loads_dry=False)  # its names are the entry points'
