"""The methods that are compared, and each of DAPO and VAPO with one part taken away."""

from typing import Any

from torch import Tensor

import rlhf
from rlhf.algorithms.advantages import Estimate, GroupIds, gae, length_adaptive_lambda, vapo

COMPLETIONS_A_STEP = 128


def _groups_of(size: int) -> dict[str, int]:
    return {"group_size": size, "batch_size": COMPLETIONS_A_STEP // size}


# With one update for each step the ratio is always 1, and no method would clip.
_FOUR_UPDATES = {"mini_batch_size": COMPLETIONS_A_STEP // 4}
_CRITIC = {"critic_learning_rate": 5e-4}

# What differs from each method's defaults. VAPO's own warm-up and alpha suit far longer runs.
METHODS: dict[str, dict[str, Any]] = {
    "grpo": _groups_of(8) | _FOUR_UPDATES,
    "dapo": _groups_of(8) | _FOUR_UPDATES,
    "vapo": _groups_of(8) | _FOUR_UPDATES | _CRITIC | {"critic_warmup_steps": 5, "alpha": 1.0},
    "ppo": _groups_of(1) | _FOUR_UPDATES | _CRITIC | {"ppo_epochs": 1},
    "reinforce": _groups_of(1) | _CRITIC,  # it has no ratio, so a second update would be biased
    "rloo": _groups_of(8) | _FOUR_UPDATES,
    "gspo": _groups_of(8) | _FOUR_UPDATES,
    "cispo": _groups_of(8) | _FOUR_UPDATES,
}

ABLATIONS: dict[str, dict[str, Any]] = {
    "dapo-no-dynamic-sampling": {"dynamic_sampling": {"type": None}},
    "dapo-no-overlong-filtering": {"apply_overlong_filtering": False},
    "dapo-no-overlong-penalty": {"overlong_penalty": False},
    "dapo-no-clip-higher": {"eps_clip_high": 0.2},
    "dapo-no-token-mean": {"loss_reduction": "sequence_mean"},
    "vapo-no-critic-warmup": {"critic_warmup_steps": 0},
    "vapo-no-decoupled-gae": {"advantage_estimator": "vapo_coupled"},
    "vapo-no-adaptive-lambda": {"advantage_estimator": "vapo_fixed_lambda"},
    "vapo-no-clip-higher": {"eps_clip_high": 0.2},
    "vapo-no-token-mean": {"loss_reduction": "sequence_mean"},
    "vapo-no-positive-loss": {"positive_loss_coef": 0.0},
    "vapo-no-groups": _groups_of(1),
    # These two test released defaults, and are not from the papers.
    "grpo-no-kl": {"kl_coeff": 0.0},
    "vapo-default-alpha": {"alpha": rlhf.VAPOConfig.alpha},
}


def method_of(variant: str) -> str:
    """Return the method that a variant is, or is an ablation of."""
    return variant.partition("-")[0]


def settings_of(variant: str) -> dict[str, Any]:
    """Return the config fields of a method or an ablation."""
    return METHODS[method_of(variant)] | ABLATIONS.get(variant, {})


@rlhf.register_advantage_estimator("vapo_coupled")
def vapo_coupled(
    rewards: Tensor, mask: Tensor, index: GroupIds, values: Tensor, gamma: float, alpha: float
) -> Estimate:
    """Return VAPO's advantages, with returns that use the policy's lambda too."""
    return gae(rewards, mask, index, values, gamma, length_adaptive_lambda(mask, alpha))


@rlhf.register_advantage_estimator("vapo_fixed_lambda")
def vapo_fixed_lambda(
    rewards: Tensor,
    mask: Tensor,
    index: GroupIds,
    values: Tensor,
    gamma: float,
    lambd: float,
    alpha: float,
) -> Estimate:
    """Return VAPO's returns, with advantages that use one lambda for every length."""
    advantages, _ = gae(rewards, mask, index, values, gamma, lambd)
    return advantages, vapo(rewards, mask, index, values, gamma, alpha)[1]
