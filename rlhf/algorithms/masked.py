"""Statistics over trained tokens.

Masked entries are selected away, never multiplied by 0: they may hold NaN.
"""

import torch
from torch import Tensor

FLAT_RANGE = 1e-6


def select(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask.bool(), values, 0)


def mean(values: Tensor, mask: Tensor) -> Tensor:
    return select(values, mask).sum() / mask.sum().clamp(min=1)


def row_mean(values: Tensor, mask: Tensor) -> Tensor:
    return select(values, mask).sum(-1) / mask.sum(-1).clamp(min=1)


def variance(values: Tensor, mask: Tensor) -> Tensor:
    centred = select(values - mean(values, mask), mask)
    return centred.square().sum() / (mask.sum() - 1).clamp(min=1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    # In float64, or the rounding of the mean of equal values would be blown up to order 1.
    exact = values.double()
    whitened = (exact - mean(exact, mask)) / (variance(exact, mask) + 1e-8).sqrt()
    return select(whitened, mask).to(values.dtype)


def on_last_token(outcomes: Tensor, mask: Tensor) -> Tensor:
    """Put each row's outcome on its last trained token."""
    counts = mask.long().cumsum(-1)
    return select(outcomes[:, None], mask.bool() & (counts == counts[:, -1:]))


def magnitude(gap: Tensor) -> Tensor:
    """abs, with no gradient where two passes differ only by rounding and the sign is chance."""
    is_rounding = gap.abs() < 400 * torch.finfo(gap.dtype).eps
    return torch.where(is_rounding, gap.detach(), gap).abs()


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
