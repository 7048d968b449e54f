"""CUDA graphs for passes that only decode, whose hundreds of small launches would otherwise keep the GPU waiting."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from avlm.engine.packed.batch import ROW_COUNTS, Batch, Layout
from avlm.engine.packed.passes import Segment


class Captured(NamedTuple):
    """A graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    tables: torch.Tensor
    hidden: torch.Tensor


class StepGraphs:
    """One graph for each of a few batch sizes; a batch is filled up to the next with `padding` steps."""

    def __init__(
        self, forward: Callable[[Batch], torch.Tensor], max_rows: int, padding: Segment, device: torch.device
    ) -> None:
        self._padding = padding
        self._captured: dict[int, Captured] = {}
        sizes = {min(size, max_rows) for size in ROW_COUNTS}
        self.rows = max(sizes)
        pool = torch.cuda.graph_pool_handle()
        for size in sorted(sizes, reverse=True):  # the smaller ones then fit in the memory of the largest
            layout = Layout([padding] * size)
            tables = layout.packed().to(device)
            forward(layout.view(tables))  # compiles what this size needs
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                hidden = forward(layout.view(tables))
            self._captured[size] = Captured(graph, tables, hidden)

    def run(self, steps: Sequence[Segment]) -> torch.Tensor:
        """The steps' final hidden states, padded, and valid until the next call."""
        size = min(size for size in self._captured if size >= len(steps))
        graph, tables, hidden = self._captured[size]
        layout = Layout([*steps, *[self._padding] * (size - len(steps))])
        tables.copy_(layout.packed().pin_memory(), non_blocking=True)
        graph.replay()
        return hidden
