"""Optimizers and schedules, and their state as plain tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from rlhf.config.base import TrainingConfig
from rlhf.models.quantized import bitsandbytes


def make_optimizer(
    parameters: Mapping[str, nn.Parameter], config: TrainingConfig, learning_rate: float
) -> torch.optim.Optimizer:
    matrices = [one for one in parameters.values() if one.ndim > 1]
    others = [one for one in parameters.values() if one.ndim <= 1]
    groups: list[dict[str, Any]] = [
        {"params": members, "weight_decay": decay}
        for members, decay in ((matrices, config.weight_decay), (others, 0.0))
        if members
    ]
    if config.optim == "sgd":
        return torch.optim.SGD(groups, lr=learning_rate)
    adam: dict[str, Any] = {
        "lr": learning_rate,
        "betas": (config.adam_beta1, config.adam_beta2),
        "eps": config.adam_epsilon,
    }
    if config.optim.endswith("8bit"):
        return bitsandbytes(config.optim).optim.AdamW8bit(groups, **adam)
    is_fusable = next(iter(parameters.values())).device.type in ("cpu", "cuda")
    return torch.optim.AdamW(groups, fused=is_fusable, **adam)


def make_scheduler(optimizer: torch.optim.Optimizer, config: TrainingConfig, steps: int) -> Any:
    warmup = math.ceil(config.warmup_steps * (steps if config.warmup_steps < 1 else 1))
    # transformers' "constant" would ignore the warm-up.
    name = config.lr_scheduler_type.replace("constant_with_warmup", "constant")
    name = "constant_with_warmup" if name == "constant" else name
    return get_scheduler(name, optimizer, num_warmup_steps=warmup, num_training_steps=steps)


def set_step(scheduler: Any, step: int) -> None:
    """The rate is a function of the step alone, so a schedule has no state to save."""
    scheduler.last_epoch = step
    for group, base, factor in zip(
        scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
    ):
        group["lr"] = base * factor(step)
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]
