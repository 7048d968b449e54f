"""Loads Qwen-VL as `hf_vlm` does, with a prompter whose positions let the forked engine run it."""

from avlm.config.spec import ModelSpec
from avlm.families.loaded import LoadedModel, Placement
from avlm.families.qwen_vl.prompts import QwenPrompter
from avlm.families.sources import ModelSources
from avlm.families.stock.loader import assemble, read_model


def load(spec: ModelSpec, sources: ModelSources, placement: Placement) -> LoadedModel:
    return assemble(spec, sources, placement, *read_model(spec, sources, placement), QwenPrompter)
