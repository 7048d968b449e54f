"""Loaders by `model_name`. Each is imported only when it is chosen, since importing torch takes seconds."""

from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from avlm.config.parts import OMNI_LOADERS
from avlm.config.spec import ModelSpec
from avlm.errors import RefusedError

if TYPE_CHECKING:
    from avlm.families.base import Loader

ENTRY_POINT_GROUP = "avlm.loaders"
BUILT_IN = (*OMNI_LOADERS, "hf_vlm")


def find_loader(spec: ModelSpec) -> "Loader":
    name = spec.weights.model_name
    if spec.execution.engine == "megatron":
        return import_module("avlm.families.omni.bridge.loader").load
    if name in BUILT_IN:
        return import_module(f"avlm.families.{'stock' if name == 'hf_vlm' else 'omni'}.loader").load
    plug_ins = entry_points(group=ENTRY_POINT_GROUP)
    if name in plug_ins.names:
        return partial(import_module("avlm.families.stock.loader").load_plug_in, plug_ins[name].load())
    raise RefusedError(f"{spec.cite('model_name')} is not a loader; use {', '.join([*BUILT_IN, *plug_ins.names])}")
