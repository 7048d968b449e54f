"""The ranks that hold one copy of the model between them.

The first rank leads: it alone has clips, encoders, a scheduler and a sampler. It sends each pass to the others, all of
them apply their shares of the layers, and partial results are summed after each layer.
"""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from avlm.config.parallelism import WHOLE, Split
from avlm.errors import ExitStatus

# A rank that dies ends the others through torchrun, so waiting needs no limit.
_NO_LIMIT = timedelta(days=20)


class Replica:
    """A whole model on one rank, until `connect` joins it with others."""

    def __init__(
        self, size: int = 1, rank: int = 0, meet: Callable[[], Any] | None = None, use_nccl: bool = False
    ) -> None:
        """`meet` returns a store of the replica's own, once all its ranks have called it."""
        self.size, self.rank = size, rank
        self.split = WHOLE
        self._meet, self._use_nccl = meet, use_nccl
        self._groups: dict[int, Any] = {}  # by size: the run of neighbouring ranks that this one is in
        self._in_step = True  # no rank is inside an exchange that this one has left

    def connect(self, split: Split) -> None:
        """A later model's call keeps the groups that there are."""
        if self.size == 1 or self._meet is None:
            return
        if not self._groups:
            self._join(self._meet())
            self._groups = {self.size: dist.group.WORLD}
        self.split = split
        for size in sorted({split.tp, split.ep * split.etp} - {1, *self._groups}):
            self._groups[size] = dist.new_subgroups(size, timeout=_NO_LIMIT)[0]

    def _join(self, store: Any) -> None:
        backend = "cpu:gloo,cuda:nccl" if self._use_nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=_NO_LIMIT)

    def rehearsal(self, store: Any, device: torch.device) -> list[tuple[str, Callable[[], None]]]:
        """Steps that connect as `connect` will, and exchange once, each with the library that it tries. Any may hang.

        They leave no group behind: a rank that failed alone while loading would wait for the others to close NCCL's.
        """

        def on_the_host() -> None:
            self._join(store)
            dist.all_reduce(torch.ones(1))

        def on_the_device() -> None:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # each thread has its own
            dist.all_reduce(ones := torch.ones(1, device=device))
            if ones.item() != self.size:
                raise RuntimeError(f"{self.size} ones added up to {ones.item()}")
            dist.all_reduce(torch.ones(1))  # none leaves while another is still receiving
            dist.destroy_process_group()

        return [("gloo", on_the_host), ("NCCL" if self._use_nccl else "gloo", on_the_device)]

    def summed(self, partial: torch.Tensor, parts: int) -> torch.Tensor:
        """In place, over the `parts` ranks that each computed one."""
        if parts > 1:
            dist.all_reduce(partial, group=self._groups[parts])
        return partial

    def least(self, amount: int) -> int:
        if self.size == 1:
            return amount
        smallest = torch.tensor(amount)
        dist.all_reduce(smallest, dist.ReduceOp.MIN)
        return int(smallest)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Around an engine's `answer`, on the first rank. The other ranks wait for passes until it ends."""
        try:
            yield
        finally:
            if self.size > 1 and self._in_step:
                with suppress(RuntimeError):  # the others may have been ended already
                    self._broadcast(None)

    @contextmanager
    def leading(self, layout: object, embeddings: torch.Tensor) -> Iterator[None]:
        """Around the layers of a pass, on the first rank."""
        with self.telling((layout, embeddings.shape)):
            if self.size > 1:
                dist.broadcast(embeddings, 0)
            yield

    @contextmanager
    def telling(self, message: object) -> Iterator[None]:
        """Around work that the other ranks join when they get the message, on the first rank."""
        if self.size == 1:
            yield
            return
        with self.in_pass():
            self._broadcast(message)
            yield

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        """A rank that fails here ends at once: the others wait inside an exchange, where any orderly end would hang."""
        self._in_step = False
        try:
            yield
        except Exception:
            traceback.print_exc()
            os._exit(ExitStatus.CRASHED)
        self._in_step = True

    def led(self, message: tuple[Any, torch.Size], like: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """A pass's layout and embeddings, on the other ranks, given the message that `leading` sent."""
        layout, shape = message
        dist.broadcast(embeddings := like.new_empty(shape), 0)
        return layout, embeddings

    def messages(self) -> Iterator[Any]:
        """What the first rank tells in one turn, on the other ranks."""
        while message := self._broadcast(None):
            yield message

    def _broadcast(self, message: Any) -> Any:
        box = [message]
        dist.broadcast_object_list(box, 0, device=torch.device("cpu"))
        return box[0]

    def close(self) -> None:
        if self._groups and self._in_step:
            dist.destroy_process_group()
