"""From a rewarded batch to the rewards a token, and the tokens that are trained."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.algorithms import masked
from rlhf.algorithms.shaping import overlong_penalty
from rlhf.config.online import OnlineConfig
from rlhf.trainers.groups import is_flat
from rlhf.types import Batch, Group, pad


def token_rewards(batch: Batch, config: OnlineConfig) -> Tensor:
    """In float64, so that large rewards keep their small differences."""
    rows = batch.completions
    placed = pad([one.token_rewards or [0.0] * len(one.ids) for one in rows], torch.float64)
    placed = masked.select(placed, batch.mask)
    totals = torch.tensor([one.reward or 0.0 for one in rows], dtype=torch.float64)
    if config.overlong_penalty:
        totals += overlong_penalty(batch.mask.sum(-1), config.max_completion_length)
    if config.whiten_rewards:
        is_rewarded = batch.mask.any(-1)
        placed /= (masked.variance(totals, is_rewarded) + 1e-8).sqrt()
        totals = masked.whiten(totals, is_rewarded)
    return placed + masked.on_last_token(totals - placed.sum(-1), batch.mask)


def trained_rows(groups: Sequence[Group], config: OnlineConfig) -> Tensor:
    """Rows that are filtered out still count in their group's statistics."""
    return torch.tensor(
        [
            not (config.zero_variance_filter and is_flat(group))
            and not (config.apply_overlong_filtering and one.truncated)
            for group in groups
            for one in group.completions
        ]
    )
