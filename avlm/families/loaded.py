"""What a loader gives the driver, and the steps that all loaders share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from avlm.config.parallelism import wants_split
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.engine.jobs import Engine
from avlm.engine.plain import PlainEngine
from avlm.engine.replica import Replica
from avlm.errors import RefusedError
from avlm.families.generation_options import generate_only_option
from avlm.families.prompter import Prompter
from avlm.families.sources import ModelSources


@dataclass(frozen=True)
class Placement:
    """Where a rank's model goes: its device, its dtype and its replica."""

    device: torch.device
    dtype: torch.dtype
    replica: Replica = field(default_factory=Replica)
    ranks_on_device: int = 1
    # False promises that no variant has another adapter. A model that transformers or a plug-in loads then keeps no
    # copy of the tensors that its adapter edits.
    changes_adapter: bool = True

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_dry(self) -> bool:
        """Then a loader checks all that it would load, but reads no weights, and its engine is never started."""
        return self.device.type == "meta"


@dataclass(frozen=True)
class LoadedModel:
    """One run's model. A loader returns the first run's, already applied; its variants share tensors and engine."""

    prompter: Prompter
    start_engine: Callable[..., Engine]  # takes a LogitsObserver or nothing; allocates state and compiles kernels
    details: dict[str, str] = field(default_factory=dict)  # what was learnt from the checkpoint, to show and record
    # On a split model's other ranks, it pairs with `start_engine`. What it returns serves one `Replica.turn`.
    start_follower: Callable[[], Callable[[], None]] | None = None
    weight_bytes: int = 0
    working_bytes: Callable[[int], int] | None = None  # the least beside the weights, for a row of that many tokens
    # Another run's model, if it has the same `Family.load_key`. It is checked as a load is, and no weight changes.
    variant: Callable[[ModelSpec, ModelSources], "LoadedModel"] | None = None
    # Makes the loaded tensors this run's, which the engine takes up at its next `answer`. After an error, nothing may
    # be answered until some variant's `apply` has succeeded.
    apply: Callable[[], None] = lambda: None
    towers: Hashable = None  # equal for variants that make the same `Features` of a clip; None if none are shared


Loader = Callable[[ModelSpec, ModelSources, Placement], LoadedModel]


def runs_plain(spec: ModelSpec, model: Any, obstacle: str | None) -> bool:
    """Whether to use the plain engine. Falling back to it is never silent."""
    if spec.execution.engine == "plain":
        return True
    if option := generate_only_option(vars(model.generation_config)):
        obstacle = obstacle or f"its generation config sets {option}"
    if obstacle and (key := wants_split(spec.execution)):
        raise RefusedError(f"{spec.cite(key)} needs the fast engine, which can't run this model, as {obstacle}")
    if obstacle:
        warn(f"falling back to the plain engine, which is far slower: fast can't run this model exactly, as {obstacle}")
    return obstacle is not None


def bytes_of(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def on_plain_engine(
    model: Any, prompter: Prompter, details: dict[str, str], engine: type[PlainEngine] = PlainEngine
) -> LoadedModel:
    return LoadedModel(prompter, partial(engine, model), details, weight_bytes=bytes_of(model))
