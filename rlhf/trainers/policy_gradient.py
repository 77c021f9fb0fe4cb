"""The online trainers. Most are their base class and their config's defaults."""

from typing import Any

import torch

from rlhf.algorithms.advantages import length_adaptive_lambda
from rlhf.config.online import DAPOConfig, GRPOConfig, PPOConfig, REINFORCEConfig, VAPOConfig
from rlhf.trainers.critic import CriticTrainer
from rlhf.trainers.online import OnlineTrainer
from rlhf.types import Batch


class GRPOTrainer(OnlineTrainer):
    method = "grpo"
    config_class = GRPOConfig


class DAPOTrainer(OnlineTrainer):
    method = "dapo"
    config_class = DAPOConfig


class PPOTrainer(CriticTrainer):
    method = "ppo"
    config_class = PPOConfig


class REINFORCETrainer(CriticTrainer):
    method = "reinforce"
    config_class = REINFORCEConfig


class VAPOTrainer(CriticTrainer):
    method = "vapo"
    config_class = VAPOConfig

    def weigh(self, batch: Batch, lots: torch.Generator) -> Batch:
        """Adds the positive-example loss: the token mean of -log p over correct completions."""
        batch, threshold = super().weigh(batch, lots), self.args.positive_reward_threshold
        is_correct = [
            one.reward is not None and one.reward >= threshold for one in batch.completions
        ]
        correct = batch.mask & torch.tensor(is_correct)[:, None]
        batch.imitation_weights = (
            self.args.positive_loss_coef * correct / correct.sum().clamp(min=1)
        )
        return batch

    def end_step(self, batch: Batch, record: dict[str, Any]) -> list[dict[str, Any]]:
        lambdas = length_adaptive_lambda(batch.mask[batch.mask.any(-1)], self.args.alpha)
        if self.args.advantage_estimator == "vapo" and 2 * (lambdas == 0).sum() > len(lambdas):
            self.watch.warn(
                "alpha",
                f"Most completions have at most {1 / self.args.alpha:.0f} tokens, where VAPO's "
                "lambda is 0 and only the critic carries the reward back. Raise alpha.",
            )
        return super().end_step(batch, record)
