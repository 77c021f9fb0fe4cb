"""Many sequences as one row without padding, with every shared beginning stored once.

Sorted sequences form a prefix tree. Each adds a run of new tokens, which sees itself causally and
its ancestors: the earlier tokens of the row that spell its beginning.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.models.attention import Kernel, as_bias
from rlhf.types import shared_length

# Short runs share one attention call up to this many tokens; past it the mask costs more than
# the calls that it saves.
_BLOCK_TOKENS = 128


class _Run(NamedTuple):
    ancestors: Tensor
    start: int
    stop: int


class PackedRow:
    def __init__(self, sequences: Sequence[list[int]], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        blocks: list[list[_Run]] = []
        paths: dict[int, Tensor] = {}
        previous: list[int] = []
        path = torch.arange(0)
        for number in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[number]
            shared = shared_length(previous, sequence)
            run = _Run(path[:shared], len(ids), len(ids) + len(sequence) - shared)
            ids += sequence[shared:]
            positions += range(shared, len(sequence))
            path = paths[number] = torch.cat([run.ancestors, torch.arange(run.start, run.stop)])
            previous = sequence
            if run.stop > run.start:
                if not blocks or run.stop - blocks[-1][0].start > _BLOCK_TOKENS:
                    blocks.append([])
                blocks[-1].append(run)

        self.ids = torch.tensor([ids], device=device)
        self.positions = torch.tensor([positions], device=device)
        self.paths = [
            paths[number] for number in range(len(sequences))
        ]  # each one's place in `ids`
        self._blocks = blocks
        # A later run's ancestors are among the first run's, or inside the block.
        self._keys = [
            torch.cat([runs[0].ancestors, torch.arange(runs[0].start, runs[-1].stop)])
            for runs in blocks
        ]
        self._all_keys = torch.cat(self._keys).to(device)
        self._biases: dict[int | None, list[Tensor | None]] = {}

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if kernel.window not in self._biases:
            self._biases[kernel.window] = [
                self._bias(runs, keys, kernel.window, query)
                for runs, keys in zip(self._blocks, self._keys, strict=True)
            ]
        # One gather and one split: a slice a block would make a row-sized gradient for each.
        key_counts = [len(keys) for keys in self._keys]
        blocks = zip(
            query.split([runs[-1].stop - runs[0].start for runs in self._blocks], dim=2),
            key.index_select(2, self._all_keys).split(key_counts, dim=2),
            value.index_select(2, self._all_keys).split(key_counts, dim=2),
            self._biases[kernel.window],
            strict=True,
        )
        return torch.cat([kernel(*block).transpose(1, 2) for block in blocks], dim=1).transpose(
            1, 2
        )

    def _bias(
        self, runs: list[_Run], keys: Tensor, window: int | None, like: Tensor
    ) -> Tensor | None:
        is_windowed = window is not None and len(keys) > window
        if len(runs) == 1 and not len(runs[0].ancestors) and not is_windowed:
            return None
        queries = torch.arange(runs[0].start, runs[-1].stop)
        on_path = torch.cat(
            [
                (torch.isin(keys, run.ancestors) | (keys >= run.start)).expand(
                    run.stop - run.start, -1
                )
                for run in runs
            ]
        )
        visible = on_path & (keys <= queries[:, None])
        if window and is_windowed:
            positions = self.positions[0].cpu()
            visible &= positions[queries, None] - positions[keys] < window
        return as_bias(visible, like)
