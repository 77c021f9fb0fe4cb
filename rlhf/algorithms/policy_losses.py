"""Policy losses. Each returns the loss per token and the share of tokens that it clipped."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms import masked
from rlhf.algorithms.registry import POLICY_LOSSES, Function, PolicyLoss, call_with_known
from rlhf.errors import ConfigError

TokenLoss = tuple[Tensor, Tensor]


def weighted_policy_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    config: Any,
    *,
    mask: Tensor,
    weights: Tensor,
    rollout_log_probs: Tensor | None = None,
    selected: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """These rows' share of the loss that `config` names, and their clip fraction."""
    log_probs, old_log_probs, advantages = (
        masked.select(masked.at_least_float32(one), mask)
        for one in (log_probs, old_log_probs, advantages)
    )
    result = call_with_known(
        POLICY_LOSSES[config.policy_loss_type].function,
        log_probs,
        old_log_probs,
        advantages,
        config,
        loss_mask=mask.to(log_probs.dtype),
        rollout_logprobs=rollout_log_probs,
        selected=selected,
    )
    if not (
        isinstance(result, tuple | list)
        and len(result) == 2
        and isinstance(result[0], Tensor)
        and result[0].shape in (log_probs.shape, ())
        and result[0].requires_grad == log_probs.requires_grad
    ):
        raise ConfigError(
            f"The policy loss {config.policy_loss_type!r} must return (loss, clip_fraction), "
            "with a loss that is computed from log_probs and is shaped like it, or is a scalar."
        )
    loss, clip_fraction = result
    # A scalar is already reduced, so its function must apply the importance weights itself.
    if config.use_tis and loss.ndim and rollout_log_probs is not None:
        correction = ratio(old_log_probs, masked.select(rollout_log_probs, mask))
        loss = loss * correction.clamp(max=config.tis_imp_ratio_cap).detach()
    if isinstance(clip_fraction, dict):  # later SkyRL plug-ins return a dict of metrics
        clip_fraction = clip_fraction.get("clip_ratio")
    share = (masked.select(loss, mask) * weights).sum()
    return share, torch.as_tensor(0.0 if clip_fraction is None else clip_fraction).detach()


def _built_in(name: str, **traits: Any) -> Callable[..., Any]:
    def register(function: Function) -> Function:
        entry = PolicyLoss(function, **{"zero_without_advantage": True, **traits})
        POLICY_LOSSES.add(name, entry, built_in=True)
        return function

    return register


def ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    return (log_probs - old_log_probs).clamp(-20, 20).exp()


def _clipped_surrogate(r: Tensor, advantages: Tensor, config: Any) -> TokenLoss:
    """-min(rA, clip(r)A), and where the clipped side was the one taken."""
    plain = r * advantages
    clipped = r.clamp(1 - config.eps_clip_low, 1 + config.eps_clip_high) * advantages
    is_clipped = clipped < plain
    return -torch.where(is_clipped, clipped, plain), is_clipped


def _share(flags: Tensor, mask: Tensor) -> Tensor:
    return masked.mean(flags.float(), mask)


@_built_in("regular")
def regular(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, config: Any, loss_mask: Tensor
) -> TokenLoss:
    loss, is_clipped = _clipped_surrogate(ratio(log_probs, old_log_probs), advantages, config)
    return loss, _share(is_clipped, loss_mask)


@_built_in("dual_clip")
def dual_clip(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, config: Any, loss_mask: Tensor
) -> TokenLoss:
    loss, clip_fraction = regular(log_probs, old_log_probs, advantages, config, loss_mask)
    capped = torch.minimum(loss, -advantages * config.clip_ratio_c)
    return torch.where(advantages < 0, capped, loss), clip_fraction


@_built_in("gspo")
def gspo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, config: Any, loss_mask: Tensor
) -> TokenLoss:
    sequence_log_ratio = masked.row_mean(log_probs - old_log_probs, loss_mask).detach()
    s = (sequence_log_ratio[:, None] + (log_probs - log_probs.detach())).clamp(max=10).exp()
    loss, is_clipped = _clipped_surrogate(s, advantages, config)
    return loss, _share(is_clipped, loss_mask)


@_built_in("sapo")
def sapo(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, config: Any) -> TokenLoss:
    positive, negative = log_probs.new_tensor([config.sapo.tau_pos, config.sapo.tau_neg])
    tau = torch.where(advantages > 0, positive, negative)
    gate = 4 / tau * torch.sigmoid(tau * (ratio(log_probs, old_log_probs) - 1))
    return -advantages * gate, torch.zeros(())


@_built_in("cispo")
def cispo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, config: Any, loss_mask: Tensor
) -> TokenLoss:
    r = ratio(log_probs, old_log_probs).detach()
    weight = r.clamp(1 - config.cispo.cispo_eps_clip_low, 1 + config.cispo.cispo_eps_clip_high)
    return -weight * advantages * log_probs, _share(weight != r, loss_mask)


@_built_in("reinforce")
def reinforce(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, config: Any
) -> TokenLoss:
    return -advantages * log_probs, torch.zeros(())


def _covariance(log_probs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    centred_advantages = advantages - masked.mean(advantages, mask)
    return (centred_advantages * (log_probs - masked.mean(log_probs, mask))).detach()


def _best(scores: Tensor, candidates: Tensor, share: float, mask: Tensor) -> Tensor:
    """Flag the highest-scoring candidates: `share` of the trained tokens, at least one."""
    count = min(max(1, math.floor(share * int(mask.sum()))), int(candidates.sum()))
    chosen = torch.where(candidates, scores, -torch.inf).flatten().topk(count).indices
    return torch.zeros_like(candidates).flatten().index_fill(0, chosen, True).view_as(candidates)


def choose_clip_cov(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    config: Any,
    mask: Tensor,
    generator: torch.Generator | None = None,
) -> Tensor:
    covariance = _covariance(log_probs, advantages, mask)
    _, is_clipped = _clipped_surrogate(ratio(log_probs, old_log_probs), advantages, config)
    band = (covariance > config.clip_cov.clip_cov_lb) & (covariance < config.clip_cov.clip_cov_ub)
    lots = torch.rand(mask.shape, generator=generator)
    return _best(lots, mask.bool() & band & ~is_clipped, config.clip_cov.clip_ratio, mask)


@_built_in("clip_cov", choose_tokens=choose_clip_cov)
def clip_cov(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    config: Any,
    loss_mask: Tensor,
    selected: Tensor,
) -> TokenLoss:
    loss, _ = _clipped_surrogate(ratio(log_probs, old_log_probs), advantages, config)
    return masked.select(loss, ~selected), _share(selected, loss_mask)


def choose_kl_cov(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    config: Any,
    mask: Tensor,
    generator: torch.Generator | None = None,
) -> Tensor:
    covariance = _covariance(log_probs, advantages, mask)
    return _best(covariance, mask.bool(), config.kl_cov.kl_cov_frac, mask)


@_built_in("kl_cov", choose_tokens=choose_kl_cov, zero_without_advantage=False)
def kl_cov(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, config: Any, selected: Tensor
) -> TokenLoss:
    penalty = config.kl_cov.ppo_kl_coef * masked.magnitude(log_probs - old_log_probs)
    loss = -ratio(log_probs, old_log_probs) * advantages + masked.select(penalty, selected)
    return loss, torch.zeros(())
