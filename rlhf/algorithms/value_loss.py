"""The critic's loss, and how much it explains."""

import torch
from torch import Tensor

from rlhf.algorithms import masked


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    error = (values - returns).square()
    if clip is None:
        return error
    held_back = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum(error, (held_back - returns).square())


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> float:
    """1 for a perfect critic, 0 for a constant one or when the returns do not vary."""
    total = float(masked.variance(returns, mask))
    return 1 - float(masked.variance(returns - values, mask)) / total if total > 1e-12 else 0.0
