"""Losses on whole completions, one value a pair or row.

A `log_ratio` is log pi - log pi_ref, summed over a completion.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def _logistic(margin: Tensor, label_smoothing: float) -> Tensor:
    return -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)


def dpo_loss(
    chosen_log_ratio: Tensor,
    rejected_log_ratio: Tensor,
    beta: float,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
) -> Tensor:
    h = chosen_log_ratio - rejected_log_ratio
    losses = {
        "sigmoid": lambda: _logistic(beta * h, label_smoothing),
        "hinge": lambda: torch.relu(1 - beta * h),
        "ipo": lambda: (h - 1 / (2 * beta)).square(),
    }
    return losses[loss_type]()


def simpo_loss(
    chosen_mean_log_prob: Tensor,
    rejected_mean_log_prob: Tensor,
    beta: float,
    gamma: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    margin = beta * (chosen_mean_log_prob - rejected_mean_log_prob) - gamma
    return _logistic(margin, label_smoothing)


def kto_loss(
    log_ratio: Tensor, desirable: Tensor, z: float, beta: float, lambda_d: float, lambda_u: float
) -> Tensor:
    return torch.where(
        desirable,
        lambda_d * torch.sigmoid(beta * (z - log_ratio)),
        lambda_u * torch.sigmoid(beta * (log_ratio - z)),
    )


def kto_reference_point(mismatched_log_ratio: Tensor, z: float | None, decay: float) -> float:
    """The moving average `z` after one more batch; `decay` weighs the old value."""
    estimate = max(0.0, float(mismatched_log_ratio.mean()))
    return estimate if z is None else decay * z + (1 - decay) * estimate


def bradley_terry_loss(chosen_score: Tensor, rejected_score: Tensor) -> Tensor:
    return -logsigmoid(chosen_score - rejected_score)
