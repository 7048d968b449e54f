"""Loads Nemotron Omni from Hugging Face or Megatron files: a base, an SFT checkpoint, or a base with an adapter."""

from avlm.config.parallelism import choose_split
from avlm.config.spec import ModelSpec
from avlm.families.loaded import LoadedModel, Placement
from avlm.families.omni import remote_code
from avlm.families.omni.blueprint import Blueprint
from avlm.families.omni.bridge import loader as bridge
from avlm.families.omni.resident import Resident
from avlm.families.omni.variant import plan_variant
from avlm.families.sources import ModelSources


def load(spec: ModelSpec, sources: ModelSources, placement: Placement) -> LoadedModel:
    if spec.execution.engine == "megatron":
        return bridge.load(spec, sources, placement)
    if spec.weights.trust_remote_code:
        return remote_code.load(spec, sources, placement)
    blueprint, replica = Blueprint(placement.dtype), placement.replica
    first = plan_variant(blueprint, spec, sources)
    split = choose_split(spec.execution, first.description.twin.config.text_config, replica.size, replica.rank)
    resident = Resident(blueprint, first, placement, split)
    loaded = resident.loaded_as(first)  # it may refuse, so before the long read
    if not placement.is_dry:
        resident.fill(first)
        loaded.apply()
    return loaded
