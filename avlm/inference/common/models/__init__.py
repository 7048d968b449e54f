"""The table of loaders: the family that each `model_name` stands for."""

from dataclasses import replace
from importlib.metadata import entry_points
from pkgutil import extend_path

from avlm.config.keys import suggest
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.families.family import Family
from avlm.families.omni import OMNI
from avlm.families.qwen_vl import QWEN_VL
from avlm.families.stock import ENTRY_POINT_GROUP, PLUG_IN, STOCK

__path__ = extend_path(__path__, __name__)  # the playbooks have modules here too
FAMILIES = (OMNI, QWEN_VL, STOCK)


def find_family(spec: ModelSpec, in_this_python: bool = True) -> Family:
    """Also refuses the settings that it can't follow. Another Python may have plug-ins that this one lacks."""
    table = {name: family for family in FAMILIES for name in family.names}
    if (name := spec.weights.model_name) not in table:
        table |= {known: PLUG_IN for known in entry_points(group=ENTRY_POINT_GROUP).names if known not in table}
    if name not in table:
        if in_this_python or suggest(name, table):
            raise RefusedError(f"{spec.cite('model_name')} is not a loader; use {', '.join(table)}")
        warn(f"{spec.cite('model_name')} is not a loader here, so the job's Python must have it as a plug-in")
    found = table.get(name, PLUG_IN)
    family = replace(found, others=tuple(other for other in FAMILIES if other is not found))
    family.require_supported(spec)
    return family
