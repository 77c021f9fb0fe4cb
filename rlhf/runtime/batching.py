"""Which rows a step takes, and how they are split into passes that fit in memory."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from rlhf.runtime import seeds
from rlhf.types import Batch, shared_length


class Cursor:
    """Walks the rows in a new order each epoch. `position` is all of its state."""

    def __init__(self, rows: int, seed: int) -> None:
        self.rows, self.seed = rows, seed
        self.position = 0

    def take(self, count: int) -> list[tuple[int, int]]:
        """Up to `count` (position, row) pairs; an epoch's last batch may be short."""
        epoch, offset = divmod(self.position, self.rows)
        rows = _order(self.rows, self.seed, epoch)[offset : offset + count].tolist()
        taken = list(enumerate(rows, start=self.position))
        self.position += len(rows)
        return taken


@lru_cache(maxsize=1)
def _order(rows: int, seed: int, epoch: int) -> torch.Tensor:
    return torch.randperm(rows, generator=seeds.generator(seed, "order", epoch))


def plan_passes(
    batch: Batch, units: Sequence[list[int]], budget: int, *, packed: bool
) -> list[list[int]]:
    """Fill passes with whole units of rows, up to `budget` tokens. A larger unit goes alone.

    Units are sorted by content when packed, so that those with a common beginning share a pass
    and pay for it once, and by length when padded.
    """
    texts = {row: batch.prompts[row] + batch.completions[row].ids for unit in units for row in unit}

    def cost(rows: list[int], more: list[int], so_far: int) -> int:
        if not packed:
            return (len(rows) + len(more)) * max(len(texts[row]) for row in more)
        for previous, row in zip([rows[-1] if rows else None, *more], more, strict=False):
            shared = 0 if previous is None else shared_length(texts[previous], texts[row])
            so_far += len(texts[row]) - shared
        return so_far

    if packed:
        ordered = sorted(units, key=lambda unit: texts[unit[0]])
    else:
        ordered = sorted(units, key=lambda unit: max(len(texts[row]) for row in unit))
    passes: list[list[int]] = []
    tokens = 0
    for unit in ordered:
        if not passes or (tokens := cost(passes[-1], unit, tokens)) > budget:
            passes.append([])
            tokens = cost([], unit, 0)
        passes[-1] += unit
    return passes
