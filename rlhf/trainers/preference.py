"""DPO, IPO and SimPO: learning from pairs."""

from torch import Tensor

from rlhf.algorithms.preference_losses import dpo_loss, simpo_loss
from rlhf.config.offline import DPOConfig, IPOConfig, SimPOConfig
from rlhf.trainers.offline import Measures, OfflineTrainer, sides, wins
from rlhf.types import Batch, present


def _pair_measures(loss: Tensor, rewards: Tensor) -> Measures:
    chosen, rejected = sides(rewards.detach())
    return {
        "loss": loss,
        "accuracy": wins(chosen - rejected),
        "margin": chosen - rejected,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }


class DPOTrainer(OfflineTrainer):
    method = "dpo"
    config_class = DPOConfig
    need = "pairs"

    @property
    def needs_reference(self) -> bool:
        return True

    def measure(self, totals: Tensor, batch: Batch) -> Measures:
        config = self.args
        log_ratios = totals - present(batch.ref_log_probs)
        if config.length_normalize:
            log_ratios = log_ratios / batch.mask.sum(-1)
        loss = dpo_loss(*sides(log_ratios), config.beta, config.loss_type, config.label_smoothing)
        return _pair_measures(loss, config.beta * log_ratios)


class IPOTrainer(DPOTrainer):
    method = "ipo"
    config_class = IPOConfig


class SimPOTrainer(OfflineTrainer):
    method = "simpo"
    config_class = SimPOConfig
    need = "pairs"

    def measure(self, totals: Tensor, batch: Batch) -> Measures:
        config = self.args
        means = totals / batch.mask.sum(-1)
        loss = simpo_loss(*sides(means), config.beta, config.gamma, config.label_smoothing)
        return _pair_measures(loss, config.beta * means)
