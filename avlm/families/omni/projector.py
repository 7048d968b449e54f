"""The vision projector's activation, which Megatron-Bridge 0.5 doesn't record. Needs no torch.

Stock 0.5 trains it with ReLU. The playbooks patch 0.5 to square that, as 0.8 and the published model do.
"""

from avlm.checkpoints.recipe import Recipe
from avlm.config.spec import AnySpec
from avlm.console import warn
from avlm.families.sources import ModelSources

KEY = "vision_projector_activation"
_PLAYBOOKS_DATASET = "ConversationJsonlProvider"


def with_trained_projector(spec: AnySpec, sources: ModelSources) -> AnySpec:
    iteration = sources.last_bridge_training
    if iteration is None:
        if spec.weights.vision_projector_activation == "relu" and sources.checkpoint.megatron and not sources.adapter:
            warn(f"{spec.cite(KEY)}, but an untrained base has the published model's relu2", affects_scores=True)
        return spec
    recipe = Recipe(iteration.run_config_path, iteration.run_config)
    is_from_playbooks = any(target.rpartition(".")[2] == _PLAYBOOKS_DATASET for target in recipe.targets())
    if is_from_playbooks or not iteration.is_from_bridge_0_5:
        if spec.weights.vision_projector_activation != "relu2":
            stack = "the playbooks' Bridge 0.5" if iteration.is_from_bridge_0_5 else "Bridge 0.8"
            warn(f"{spec.cite(KEY)}, but {recipe.path} is from {stack}, which trains with relu2", affects_scores=True)
        if iteration.is_from_bridge_0_5 and not spec.is_set(KEY) and not spec.continues_format_1:
            return spec.with_value(KEY, "relu2", str(recipe.path))
    elif not spec.is_set(KEY):
        spec.refuse_new_run(
            f"{iteration.folder} was trained with Bridge 0.5, which doesn't record its vision projector's activation. "
            f"Set {KEY}: relu if that was stock 0.5, and relu2 if it had the playbooks' patch"
        )
    return spec
