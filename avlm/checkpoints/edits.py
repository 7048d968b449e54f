"""What an adapter does to a model's weights, whoever wrote it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from avlm.checkpoints.stored import Region, StoredTensor
from avlm.console import warn
from avlm.errors import RefusedError, list_names

Values = torch.Tensor | StoredTensor


@dataclass(frozen=True)
class LowRank:
    """A LoRA update: `scale` times `b` @ `a`."""

    a: Values
    b: Values
    scale: float
    magnitude: torch.Tensor | None = None  # DoRA's length for each output
    transposed: bool = False  # an embedding's rows are its inputs

    @property
    def weight_shape(self) -> tuple[int, ...]:
        shape = (self.b.shape[0], *self.a.shape[1:])
        return shape[::-1] if self.transposed else shape

    @property
    def is_zero(self) -> bool:
        """As LoRA starts, before any training."""
        return not all(_float32(factor, torch.device("cpu")).any() for factor in (self.b, self.a))

    def rows(self, rows: slice | None) -> "LowRank":
        """For some of the outputs."""
        if rows is None:
            return self
        return replace(self, b=self.b[rows], magnitude=None if self.magnitude is None else self.magnitude[rows])

    def added_to(self, base: Values, region: Region, device: torch.device) -> torch.Tensor:
        """That region of the sum. In float32, so that the caller rounds once."""
        cuts = (*region, *[slice(None)] * (len(base.shape) - len(region)))
        outputs, *inputs = cuts[::-1] if self.transposed else cuts
        # DoRA scales an output by its length over all inputs, so those are cut last.
        before, after = ([slice(None)] * len(inputs), inputs) if self.magnitude is not None else (inputs, [])
        update = self.rows(outputs)
        a, b = _float32(update.a[:, *before], device).flatten(1), _float32(update.b, device).flatten(1)
        # Not widened: the sum is in float32 anyway, and a vocabulary's worth of that is 1.4 GB.
        weight = as_tensor(base[*before, outputs] if self.transposed else base[outputs, *before]).to(device)
        weight = weight.T if self.transposed else weight
        merged = (b @ a).mul_(self.scale).add_(weight.flatten(1))
        if update.magnitude is not None:
            merged *= update.magnitude.to(merged).view(-1, 1) / merged.norm(dim=1, keepdim=True)
        merged = merged.view(weight.shape)[:, *after]
        return merged.T if self.transposed else merged


def as_tensor(values: Values) -> torch.Tensor:
    return values.read() if isinstance(values, StoredTensor) else values


def _float32(values: Values, device: torch.device) -> torch.Tensor:
    return as_tensor(values).to(device).float()


@dataclass(frozen=True)
class Weight:
    """The value that one of the model's tensors is to have."""

    base: Values
    update: LowRank | None = None

    def copy_to(self, target: torch.Tensor, region: Region = ()) -> None:
        """Reads and merges only that region, whose shape the target has."""
        if self.update:
            target.copy_(self.update.added_to(self.base, region, target.device))
        elif isinstance(self.base, StoredTensor):
            self.base[region].copy_to(target)
        else:
            target.copy_(self.base[region])


@dataclass
class Edits:
    """An adapter's changes to a model's weights, by target name."""

    replacements: dict[str, StoredTensor] = field(default_factory=dict)
    updates: dict[str, LowRank] = field(default_factory=dict)

    @property
    def targets(self) -> set[str]:
        return self.replacements.keys() | self.updates.keys()

    def require_usable(self, adapter: Path, strays: list[str]) -> None:
        """`strays` are the adapter's tensors that found no place."""
        if strays:
            problem = f"the model has no place for these tensors of the adapter in {adapter}: {list_names(strays)}"
            raise RefusedError(f"{problem}. Was it trained on another model?")

    def warn_if_untrained(self, adapter: Path) -> None:
        if self.updates and all(update.is_zero for update in self.updates.values()):
            problem = f"the LoRA factors in {adapter} are all zero, as before training"
            warn(f"{problem}, so they change no answer", affects_scores=True)

    def applied_to(self, name: str, base: Values) -> Weight:
        return Weight(self.replacements.get(name, base), self.updates.get(name))
