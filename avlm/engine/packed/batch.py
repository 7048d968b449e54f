"""Lays a pass out as the integer tables that the kernels read, and moves them to the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from avlm.engine.kernels.arguments import PROMPT_TILE, STEP_TILE, Segments, Tiles
from avlm.engine.packed.passes import Segment

Table = npt.NDArray[np.int32]

# cuBLAS picks a kernel by the number of rows, and waits for the GPU to run dry whenever it loads a new one.
ROW_COUNTS = (1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 896, 1024)


def padded(indices: npt.ArrayLike) -> npt.NDArray[np.int64]:
    """With zeros added, up to one of ROW_COUNTS."""
    given = np.asarray(indices, dtype=np.int64)
    return np.pad(given, (0, next((count - len(given) for count in ROW_COUNTS if count >= len(given)), 0)))


@dataclass(frozen=True)
class Batch:
    """A pass's tables on the device. Tokens lie in the order steps, prefixes, suffixes."""

    groups: Sequence[Segments]  # a group may fork states that an earlier one wrote
    tile_sets: Sequence[Tiles]
    position: torch.Tensor  # where each token's keys go, as int64
    step_slots: torch.Tensor  # that they read
    last_tokens: torch.Tensor  # of each segment, padded


class Layout:
    """A pass's tables on the host. For steps alone, their shapes depend on nothing but the number of steps."""

    def __init__(
        self, steps: Sequence[Segment], prefixes: Sequence[Segment] = (), suffixes: Sequence[Segment] = ()
    ) -> None:
        segments = [*steps, *prefixes, *suffixes]
        fields = [(s.length, s.source_slot, s.slot, s.backlog, s.kv_start, s.offset) for s in segments]
        lengths, sources, slots, backlogs, kv_starts, offsets = np.array(fields, dtype=np.int32).T
        ends = np.cumsum(lengths)
        firsts = ends - lengths
        table = np.stack([firsts, lengths, sources, slots, backlogs], axis=1)
        groups = np.split(table, [len(steps), len(steps) + len(prefixes)])
        self._extents = [(int(group[:, 1].sum()), int(group[:, 1].max(initial=0))) for group in groups]
        self._tables = [
            *groups,
            _step_tiles(steps),
            _prompt_tiles(segments[len(steps) :], len(steps)),
            np.repeat(kv_starts, lengths),
            np.repeat(kv_starts + offsets - firsts, lengths) + np.arange(ends[-1]),
            padded(ends - 1),
        ]
        # Each table starts on 16 bytes, or Triton would compile its kernels again for the other alignment.
        self._starts = np.cumsum([0] + [-(-table.size // 4) * 4 for table in self._tables]).tolist()

    def packed(self) -> torch.Tensor:
        buffer = np.zeros(self._starts[-1], dtype=np.int32)
        for start, table in zip(self._starts, self._tables, strict=False):
            buffer[start : start + table.size] = table.ravel()
        return torch.from_numpy(buffer)

    def view(self, packed: torch.Tensor) -> Batch:
        """The batch whose tables are views of `packed`, now on the device."""
        *groups, step_tiles, prompt_tiles, own_start, position, last_tokens = (
            packed[start : start + table.size].view(table.shape)
            for start, table in zip(self._starts, self._tables, strict=False)
        )
        return Batch(
            groups=[Segments(part, *self._extents[i], are_steps=i == 0) for i, part in enumerate(groups) if len(part)],
            tile_sets=[
                Tiles(table, own_start, position, are_steps=table is step_tiles)
                for table in (step_tiles, prompt_tiles)
                if len(table)
            ],
            position=position.long(),
            step_slots=groups[0][:, 2].long(),
            last_tokens=last_tokens,
        )


def _step_tiles(steps: Sequence[Segment]) -> Table:
    """As many tiles as steps, the spare ones empty."""
    tiles: list[list[int]] = []
    for token, step in enumerate(steps):
        shared = [step.shared_kv.start, len(step.shared_kv)]
        if tiles and tiles[-1][2:] == shared and tiles[-1][1] < STEP_TILE:
            tiles[-1][1] += 1
        else:
            tiles.append([token, 1, *shared])
    return np.array(tiles + [[0, 0, 0, 0]] * (len(steps) - len(tiles)), dtype=np.int32).reshape(-1, 4)


def _prompt_tiles(segments: Sequence[Segment], first: int) -> Table:
    tables = [np.empty((0, 4), dtype=np.int32)]
    for segment in segments:
        starts = np.arange(0, segment.length, PROMPT_TILE)
        table = np.empty((len(starts), 4), dtype=np.int32)
        table[:, 0] = first + starts
        table[:, 1] = np.minimum(PROMPT_TILE, segment.length - starts)
        table[:, 2:] = segment.shared_kv.start, len(segment.shared_kv)
        tables.append(table)
        first += segment.length
    return np.concatenate(tables)
