"""The vision projector's activation, which Megatron-Bridge 0.5 doesn't record. Needs no torch.

Stock 0.5 trains it with ReLU. The playbooks patch 0.5 to square that, as 0.8 and the published model do.
"""

from avlm.checkpoints.megatron.index import RUN_CONFIG
from avlm.checkpoints.recipe import Recipe
from avlm.config.settings import Settings
from avlm.console import warn
from avlm.inference.common.models.sources import ModelSources

KEY = "vision_projector_activation"
_PLAYBOOKS_DATASET = "ConversationJsonlProvider"


def with_trained_projector(settings: Settings, sources: ModelSources) -> Settings:
    iteration = sources.last_bridge_training
    if iteration is None:
        if settings.vision_projector_activation == "relu" and sources.checkpoint.megatron and not sources.adapter:
            warn(f"{settings.cite(KEY)}, but an untrained base has the published model's relu2", affects_scores=True)
        return settings
    recipe = Recipe(iteration.folder / RUN_CONFIG, iteration.run_config)
    is_from_playbooks = any(target.rpartition(".")[2] == _PLAYBOOKS_DATASET for target in recipe.targets())
    if is_from_playbooks or not iteration.is_from_bridge_0_5:
        if settings.vision_projector_activation != "relu2":
            stack = "the playbooks' Bridge 0.5" if iteration.is_from_bridge_0_5 else "Bridge 0.8"
            warn(
                f"{settings.cite(KEY)}, but {recipe.path} is from {stack}, which trains with relu2", affects_scores=True
            )
        if iteration.is_from_bridge_0_5 and not settings.is_set(KEY) and not settings.continues_format_1:
            return settings.with_value(KEY, "relu2", str(recipe.path))
    elif not settings.is_set(KEY):
        settings.refuse_new_run(
            f"{iteration.folder} was trained with Bridge 0.5, which doesn't record its vision projector's activation. "
            f"Set {KEY}: relu if that was stock 0.5, and relu2 if it had the playbooks' patch"
        )
    return settings
