"""Advantage estimators. Each returns (advantages, returns), 0 outside the mask."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms import masked
from rlhf.algorithms.registry import ESTIMATORS, Estimator, Function, call_with_known
from rlhf.errors import ConfigError

GroupIds = Tensor | Sequence[Hashable]
Estimate = tuple[Tensor, Tensor]


def estimate_advantages(
    name: str, token_level_rewards: Tensor, response_mask: Tensor, index: Any, **options: Any
) -> Estimate:
    """Run the estimator registered as `name`, and check what it gives back."""
    rewards = masked.select(token_level_rewards, response_mask)
    result = call_with_known(
        ESTIMATORS[name].function, rewards, response_mask.to(rewards.dtype), index, **options
    )
    if not (
        isinstance(result, tuple | list)
        and len(result) == 2
        and all(isinstance(one, Tensor) and one.shape == rewards.shape for one in result)
    ):
        raise ConfigError(
            f"The advantage estimator {name!r} must return (advantages, returns): two tensors "
            f"shaped like response_mask, here {tuple(rewards.shape)}."
        )
    advantages, returns = (masked.select(one.detach(), response_mask) for one in result)
    return advantages.to(rewards.dtype), returns.to(rewards.dtype)


def _built_in(name: str, *, groups: bool = False, values: bool = False) -> Callable[..., Any]:
    def register(function: Function) -> Function:
        ESTIMATORS.add(name, Estimator(function, groups, values), built_in=True)
        return function

    return register


def _within_groups(
    rewards: Tensor, mask: Tensor, index: GroupIds, compare: Callable[[Tensor], Tensor]
) -> Estimate:
    """Give every token its row's standing in its group. A flat group gets exactly 0."""
    totals = rewards.double().sum(-1)
    members: dict[Hashable, list[int]] = {}
    for row, group in enumerate(index.tolist() if isinstance(index, Tensor) else index):
        members.setdefault(group, []).append(row)
    standing = torch.zeros_like(totals)
    for rows in members.values():
        if totals[rows].max() - totals[rows].min() > masked.FLAT_RANGE:
            standing[rows] = compare(totals[rows])
    advantages = masked.select(standing[:, None].to(rewards.dtype), mask)
    return advantages, advantages


@_built_in("grpo", groups=True)
def grpo(rewards: Tensor, mask: Tensor, index: GroupIds, grpo_norm_by_std: bool = True) -> Estimate:
    def standardize(totals: Tensor) -> Tensor:
        centred = totals - totals.mean()
        return centred / (totals.std() + 1e-6) if grpo_norm_by_std else centred

    return _within_groups(rewards, mask, index, standardize)


@_built_in("rloo", groups=True)
def rloo(rewards: Tensor, mask: Tensor, index: GroupIds) -> Estimate:
    def minus_the_others(totals: Tensor) -> Tensor:
        return totals - (totals.sum() - totals) / (len(totals) - 1)

    return _within_groups(rewards, mask, index, minus_the_others)


@_built_in("rank", groups=True)
def rank(rewards: Tensor, mask: Tensor, index: GroupIds) -> Estimate:
    """ThinkRL's rank weights: K softmax(rank / K) - 1, with ties averaged."""

    def weigh_ranks(totals: Tensor) -> Tensor:
        gaps = totals[:, None] - totals[None, :]
        ranks = (gaps > masked.FLAT_RANGE).sum(1) + (gaps.abs() <= masked.FLAT_RANGE).sum(1) / 2
        return len(totals) * (ranks.double() / len(totals)).softmax(0) - 1

    return _within_groups(rewards, mask, index, weigh_ranks)


def discounted_sums(terms: Tensor, mask: Tensor, discount: float | Tensor) -> Tensor:
    """s_t = terms_t + discount * s_{t+1}, skipping holes as if they were deleted."""
    mask = mask.bool()
    sums = torch.zeros_like(terms)
    running = terms.new_zeros(len(terms))
    for t in reversed(range(terms.shape[1])):
        running = torch.where(mask[:, t], terms[:, t] + discount * running, running)
        sums[:, t] = running
    return masked.select(sums, mask)


def td_errors(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """delta_t = r_t + gamma V_{t+1} - V_t, where t+1 is the next trained token."""
    order = _trained_first(mask)
    compact = masked.select(values, mask).gather(1, order)
    following = torch.cat([compact[:, 1:], torch.zeros_like(compact[:, :1])], dim=1)
    next_values = torch.zeros_like(values).scatter(1, order, following)
    return masked.select(rewards + gamma * next_values - values, mask)


def _trained_first(mask: Tensor) -> Tensor:
    return mask.long().argsort(dim=1, descending=True, stable=True)


def raw_gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lambd: float | Tensor
) -> Tensor:
    return discounted_sums(td_errors(rewards, values, mask, gamma), mask, gamma * lambd)


@_built_in("gae", values=True)
def gae(
    rewards: Tensor, mask: Tensor, index: GroupIds, values: Tensor, gamma: float, lambd: float
) -> Estimate:
    advantages = raw_gae(rewards, values, mask, gamma, lambd)
    return masked.whiten(advantages, mask), advantages + values


def length_adaptive_lambda(mask: Tensor, alpha: float) -> Tensor:
    return (1 - 1 / (alpha * mask.sum(-1).clamp(min=1))).clamp(min=0)


@_built_in("vapo", values=True)
def vapo(
    rewards: Tensor, mask: Tensor, index: GroupIds, values: Tensor, gamma: float, alpha: float
) -> Estimate:
    """GAE whose lambda grows with a row's length; the critic gets Monte Carlo returns."""
    advantages = raw_gae(rewards, values, mask, gamma, length_adaptive_lambda(mask, alpha))
    return masked.whiten(advantages, mask), discounted_sums(rewards, mask, gamma)


def raw_lag_decay_gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lambd: float, decay: float
) -> Tensor:
    """a_t = sum over lags l of (gamma lambd exp(-decay l))^l delta_{t+l}."""
    order = _trained_first(mask)
    errors = td_errors(rewards, values, mask, gamma).gather(1, order)
    lags = torch.arange(mask.shape[1], dtype=errors.dtype)
    weights = (gamma * lambd * torch.exp(-decay * lags)) ** lags
    sums = torch.zeros_like(errors)
    for lag, weight in enumerate(weights[weights > 0]):
        sums[:, : len(lags) - lag] += weight * errors[:, lag:]
    return torch.zeros_like(sums).scatter(1, order, sums)


@_built_in("gae_lag_decay", values=True)
def gae_lag_decay(
    rewards: Tensor,
    mask: Tensor,
    index: GroupIds,
    values: Tensor,
    gamma: float,
    lambd: float,
    lag_decay_alpha: float,
    max_seq_len: int,
) -> Estimate:
    """ThinkRL's per-lag GAE."""
    decay = lag_decay_alpha / max_seq_len
    advantages = raw_lag_decay_gae(rewards, values, mask, gamma, lambd, decay)
    return masked.whiten(advantages, mask), advantages + values


@_built_in("reinforce++")
def reinforce_plus_plus(rewards: Tensor, mask: Tensor, index: GroupIds, gamma: float) -> Estimate:
    returns = discounted_sums(rewards, mask, gamma)
    return masked.whiten(returns, mask), returns


@_built_in("reinforce", values=True)
def reinforce(
    rewards: Tensor, mask: Tensor, index: GroupIds, gamma: float, values: Tensor | None = None
) -> Estimate:
    """The return minus a baseline: the critic's value, or else the batch's mean total reward."""
    returns = discounted_sums(rewards, mask, gamma)
    if values is None:
        values = masked.mean(rewards.double().sum(-1), mask.bool().any(-1)).to(rewards.dtype)
    return returns - values, returns
