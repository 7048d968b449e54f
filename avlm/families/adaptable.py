"""A model that transformers or a plug-in loaded, as each of its runs has it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from avlm.checkpoints.edits import Edits
from avlm.checkpoints.lora import read_adapter
from avlm.checkpoints.weight_map import Rename, WeightMap, same_name
from avlm.families.adapter_settings import generation_config_for
from avlm.families.loaded import Placement
from avlm.families.sources import ModelSources
from avlm.families.switch import Adapter, WeightSwitch


class Adapted(NamedTuple):
    """What a run makes of the model."""

    model: Any  # with the run's generation config, for its prompter. The tensors are the loaded ones
    details: dict[str, str]
    apply: Callable[[], None]


class Adaptable:
    """A loaded base that takes any run's adapter and generation config."""

    def __init__(self, model: Any, placement: Placement, rename: Rename = same_name) -> None:
        self._model, self._placement, self._rename = model, placement, rename
        self._generation_config = model.generation_config
        self._switch = WeightSwitch(model, can_undo=placement.changes_adapter)

    def for_run(self, sources: ModelSources) -> Adapted:
        """Checks the run's adapter, and changes nothing yet."""
        view, details = copy.copy(self._model), {}
        view.generation_config = generation_config_for(self._generation_config, sources)
        adapter = Adapter.of(sources, partial(self._read, sources))
        if sources.adapter:
            edits = adapter.read()
            edits.warn_if_untrained(sources.adapter)
            details = sources.extras.details | {"adapter": f"merged into {len(edits.targets)} tensors"}
        return Adapted(view, details, partial(self._apply, adapter, view.generation_config))

    def _read(self, sources: ModelSources) -> Edits:
        assert sources.adapter
        return read_adapter(sources.adapter, WeightMap(self._model, self._rename), None, sources.extras.weights)

    def _apply(self, adapter: Adapter, generation_config: Any) -> None:
        if self._placement.is_dry:
            return
        self._switch.apply(adapter)
        self._model.generation_config = generation_config
