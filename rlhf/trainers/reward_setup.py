"""Turning a trainer's reward arguments into the rewards that it calls."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch

from rlhf.config.online import OnlineConfig
from rlhf.console import logger
from rlhf.data.columns import ANSWERS, canonical_name
from rlhf.data.dataset import TrainingData
from rlhf.errors import RewardError
from rlhf.rewards.classifier import ClassifierReward
from rlhf.rewards.hooks import Reward, RewardSet
from rlhf.rewards.maths import math_reward
from rlhf.rewards.process import ProcessReward


class RewardSetup:
    def __init__(
        self,
        hooks: Any,
        reward_model: Any,
        config: OnlineConfig,
        datasets: Sequence[TrainingData],
        *,
        is_optional: bool,
    ) -> None:
        listed = [*_listed(hooks), *_listed(reward_model)]
        # As in TRL, a name or a model among the functions is a reward model.
        self.hooks = [
            ClassifierReward(one, trust_remote_code=config.trust_remote_code)
            if isinstance(one, str | os.PathLike) or hasattr(one, "save_pretrained")
            else one
            for one in listed
        ]
        self.is_automatic = not self.hooks and not is_optional  # an environment gives rewards too
        if self.is_automatic and not config.use_verifiable_rewards:
            raise RewardError("There is no reward. Pass reward_fn (--reward) or reward_model.")
        self.rewards = RewardSet(
            [math_reward] if self.is_automatic else self.hooks, config.reward_weights
        )
        for data in datasets:
            self._check(data)
        if self.is_automatic and datasets:
            logger.info("The reward is the maths checker: 1 for the right final answer, else 0.")

    def _check(self, data: TrainingData) -> None:
        """Before the model loads, so that a misspelt parameter costs nothing."""
        columns = data.summary.columns
        if self.is_automatic and not any(name in columns for name in ANSWERS):
            raise RewardError(
                f"There is no reward: {data.table.name} has no answer column for the maths "
                "checker. Pass reward_fn (--reward) or reward_model."
            )
        _check_columns(self.rewards, data)

    def ready(self, data: TrainingData, device: torch.device, bf16: bool | None) -> RewardSet:
        self._check(data)
        return _placed(self.rewards, device, bf16)

    def recipe(self) -> dict[str, Any]:
        models = [one.source.name for one in self.hooks if _is_plain_model(one)]
        named = [address_of(one) for one in self.hooks if not _is_plain_model(one)]
        return {key: value for key, value in (("reward", named), ("reward_model", models)) if value}


class MetricSetup:
    """Hooks in the rewards' forms that only ever see held-out completions."""

    def __init__(self, hooks: Any, data: TrainingData | None) -> None:
        self.hooks = _listed(hooks)
        self.metrics = RewardSet(self.hooks)
        if data is not None:
            _check_columns(self.metrics, data)

    def ready(self, data: TrainingData, device: torch.device, bf16: bool | None) -> RewardSet:
        _check_columns(self.metrics, data)
        return _placed(self.metrics, device, bf16)

    def recipe(self) -> dict[str, Any]:
        return {"metric": [address_of(one) for one in self.hooks]} if self.hooks else {}


def _check_columns(hooks: RewardSet, data: TrainingData) -> None:
    columns = data.summary.columns
    for hook in hooks.rewards:
        signature = hook.signature
        signature.check_columns(columns, data.table.name)
        # A batched hook gets None for a row that lacks a column, as in TRL.
        for name in () if signature.is_batched else signature.required_columns:
            if (index := columns[canonical_name(name)]) is not None:
                signature.check_columns(data.source(index)[1], data.table.where(index))


def _placed(hooks: RewardSet, device: torch.device, bf16: bool | None) -> RewardSet:
    for hook in hooks.rewards:
        if isinstance(hook.function, ClassifierReward | ProcessReward):
            hook.function.place(device, bf16)
    return hooks


def _is_plain_model(hook: Any) -> bool:
    return isinstance(hook, ClassifierReward) and hook.label is None and bool(hook.source.name)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def address_of(hook: Any) -> str:
    """What `--reward` takes. A hook with no address gets one that fails, so no rerun omits it."""
    if address := getattr(hook, "rlhf_address", None):
        return str(address)
    if not inspect.isfunction(hook):
        return f"<{hook.name if isinstance(hook, Reward) else type(hook).__name__}>"
    is_installed = "site-packages" in hook.__code__.co_filename or hook.__module__.startswith(
        "rlhf."
    )
    return f"{hook.__module__ if is_installed else hook.__code__.co_filename}:{hook.__qualname__}"
