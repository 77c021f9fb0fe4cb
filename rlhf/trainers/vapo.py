"""Value-based augmented proximal policy optimization (VAPO): https://arxiv.org/abs/2504.05118

VAPO adapts PPO to long reasoning. Its policy loss is PPO's clipped loss,
`rlhf.algorithms.policy_losses.regular`, plus the positive-example loss in this file. The rest of
what it adds is in the defaults of `VAPOConfig`, in `rlhf.config.online`:

- GAE's lambda grows with a completion's length, and the critic learns from Monte Carlo returns:
  `rlhf.algorithms.advantages.vapo`.
- The critic is trained alone at first: `critic_warmup_steps`, in `ActorCriticTrainer`.
- As in DAPO, it samples groups, clips higher, and takes the mean over tokens.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms.advantages import length_adaptive_lambda
from rlhf.config.online import VAPOConfig
from rlhf.runtime.engine import Objective
from rlhf.trainers.ppo import ActorCriticTrainer
from rlhf.training.batches import Experience, PolicyBatch
from rlhf.types import Loss, Metrics, TokenScores, present

_SHORTEST_REACH = 10  # tokens; a reward reaches back by about 1 / (1 - lambda)


@dataclass(kw_only=True)
class _VAPOBatch(PolicyBatch):
    positive_weights: Tensor  # each token's weight in the positive-example loss


class VAPOTrainer(ActorCriticTrainer[VAPOConfig]):
    """Trains a policy and a critic with VAPO (https://arxiv.org/abs/2504.05118).

    Args:
        model: A hub name, a folder with a model or an adapter, or a loaded model.
        reward_funcs: A reward hook or a list of hooks. The default checks maths answers.
        args: The `VAPOConfig`, a dict of its fields, or the path of a YAML file.
        train_dataset: Rows with a `prompt` or `messages`, and any columns that the rewards read.

    `__init__` describes the other arguments, such as `eval_dataset` and `peft_config`.

    Example:
        from rlhf import VAPOConfig, VAPOTrainer

        trainer = VAPOTrainer(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            reward_funcs=lambda completion: -len(completion) / 100,
            args=VAPOConfig(critic_warmup_steps=0, max_completion_length=8),
            train_dataset=["Name a colour.", "Name a fruit."],
        )
        print(trainer.train().metrics)
    """

    method = "vapo"
    config_class = VAPOConfig

    def policy_objective(self, batch: PolicyBatch) -> Objective[Any]:
        """Return PPO's loss plus the mean of -log p over the tokens of correct completions."""
        config, ppo = self.args, super().policy_objective(batch)
        is_correct = [
            completion.reward is not None and completion.reward >= config.positive_reward_threshold
            for completion in batch.completions
        ]
        correct = batch.mask & torch.tensor(is_correct)[:, None]
        weights = config.positive_loss_coef * correct / correct.sum().clamp(min=1)

        def vapo_loss(part: _VAPOBatch, scores: TokenScores) -> Loss:
            ppo_loss = ppo.loss_of(part, scores)
            log_probs = scores.per_token
            positive_example_loss = -(log_probs * part.positive_weights).sum()
            return Loss(ppo_loss.value + positive_example_loss, ppo_loss.metrics)

        return Objective(
            "policy",
            _VAPOBatch(**batch.fields_of(PolicyBatch), positive_weights=weights),
            vapo_loss,
            needed_rows=present(ppo.needed_rows) | (weights != 0).any(-1),
        )

    def end_step(self, batch: Experience, metrics: Metrics) -> Metrics:
        """Warn if most completions are too short for the length-adaptive lambda."""
        lambdas = length_adaptive_lambda(batch.mask[batch.mask.any(-1)], self.args.alpha)
        # With a larger alpha, a reward reaches over most of a completion of any length.
        can_fall_short = self.args.advantage_estimator == "vapo" and self.args.alpha < 0.5
        if can_fall_short and 2 * (lambdas < 1 - 1 / _SHORTEST_REACH).sum() > len(lambdas):
            self.health.warn(
                "alpha",
                f"Most completions have under {_SHORTEST_REACH / self.args.alpha:.0f} tokens, "
                f"where VAPO's lambda carries a reward back by under {_SHORTEST_REACH} tokens and "
                "leaves the rest to the critic. That can make the model worse. Raise alpha to 1.",
            )
        return super().end_step(batch, metrics)
