"""Changes the adapter that is merged into a loaded model. Every family does it this way."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import NamedTuple

import torch

from avlm.checkpoints.edits import Edits, Values
from avlm.checkpoints.fill import READER_THREADS, Copy, fill
from avlm.checkpoints.weight_map import WeightMap
from avlm.engine.packed.sharding import Shard
from avlm.errors import RefusedError
from avlm.families.base_tensors import BaseTensors
from avlm.families.sources import ModelSources

Shards = Callable[[str, tuple[int, ...]], Iterable[Shard]]  # what fills the model's tensor of that name and shape
_Part = tuple[Shard, torch.Tensor]  # and the model's tensor that it goes into
SMALL_ELEMENTS = 8 << 20


class Adapter(NamedTuple):
    """A run's adapter, or its lack of one. It holds no tensors, since a sweep keeps one for each of its runs."""

    identity: Hashable
    read: Callable[[], Edits]

    @classmethod
    def of(cls, sources: ModelSources, read: Callable[[], Edits]) -> "Adapter":
        if sources.adapter is None:
            return cls((), Edits)
        files = sources.files()["adapter"]
        stamps = ((path, path.stat()) for path in sorted(files.weight_files() | files.small_files()))
        return cls(tuple((path, stamp.st_ino, stamp.st_ctime_ns) for path, stamp in stamps), read)


class WeightSwitch:
    """The one writer of a loaded model's weights. It writes in place, as engines and CUDA graphs hold addresses.

    An edited tensor is always made anew from the base's values, so it is what a load of its own would give.
    """

    def __init__(
        self, model: torch.nn.Module, shards: Shards = lambda name, _: [Shard(name)], can_undo: bool = True
    ) -> None:
        """One that can't undo takes a single adapter, and keeps no copy of what that overwrites."""
        self._model, self._shards = model, shards
        self._base = BaseTensors(next(model.parameters()).device) if can_undo else None
        self._in_place: Hashable = ()  # the adapter's identity; None while the weights are no one model's
        self._edited: set[str] = set()  # all that may differ from the base, by their names in the whole model

    def fill(self, adapter: Adapter, stored: Mapping[str, Values]) -> None:
        """Gives an allocated model all its values."""
        edits = adapter.read()
        fill(
            [
                Copy(edits.applied_to(shard.source, stored[shard.source]), target[shard.region], shard.source_region)
                for shard, target in self._parts()
            ]
        )
        self._in_place, self._edited = adapter.identity, edits.targets

    def apply(self, adapter: Adapter, stored: Mapping[str, Values] | None = None) -> None:
        """Without `stored`, the model is whole, and the base is what it held before its first adapter."""
        if adapter.identity == self._in_place:
            return
        if self._edited and self._base is None:
            raise RefusedError("the adapter's files are not those that the model was loaded with")
        edits = adapter.read()
        self.renew_next(edits.targets)
        _untie(self._model, edits.targets)
        parts: dict[str, list[_Part]] = {}
        for shard, target in self._parts():  # found anew each time: an engine that starts moves q, k and v
            if shard.source in self._edited:
                parts.setdefault(shard.source, []).append((shard, target))
        originals = {name: stored[name] if stored else target for name, ((_, target), *_) in parts.items()}
        if self._base:
            self._base.keep(originals)

        def rewrite(name: str) -> None:
            weight = edits.applied_to(name, (self._base or originals)[name])
            for shard, target in parts[name]:
                weight.copy_to(target[shard.region], shard.source_region)

        _for_each(rewrite, {name: prod(values.shape) for name, values in originals.items()})
        self._in_place, self._edited = adapter.identity, edits.targets

    def renew_next(self, names: Iterable[str]) -> None:
        """Has the next `apply` write these tensors, whichever adapter it is for."""
        self._in_place = None
        self._edited = self._edited.union(names)

    def _parts(self) -> Iterator[_Part]:
        for name, target in WeightMap(self._model).targets.items():
            yield from ((shard, target) for shard in self._shards(name, target.shape))


def _for_each(rewrite: Callable[[str], None], sizes: Mapping[str, int]) -> None:
    """Experts come in thousands, and mostly from disk. Large tensors go singly: a running engine leaves little room."""
    for name in (name for name, size in sizes.items() if size > SMALL_ELEMENTS):
        rewrite(name)
    with ThreadPoolExecutor(READER_THREADS) as pool:
        list(pool.map(rewrite, (name for name, size in sizes.items() if size <= SMALL_ELEMENTS)))


def _untie(model: torch.nn.Module, edited: set[str]) -> None:
    """A head tied to the embeddings gets its own copy, or editing one would change both."""
    names_by_tensor: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_tensor.setdefault(id(parameter), []).append(name)
    for names in names_by_tensor.values():
        for name in edited.intersection(names) if len(names) > 1 else ():
            module, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(module), leaf, torch.nn.Parameter(model.get_parameter(name).detach().clone()))
