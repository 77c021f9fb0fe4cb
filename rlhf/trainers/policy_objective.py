"""The policy's loss in an online update: policy gradient, KL, entropy and imitation."""

from dataclasses import dataclass

from rlhf.algorithms import masked
from rlhf.algorithms.kl import token_kl
from rlhf.algorithms.policy_losses import weighted_policy_loss
from rlhf.algorithms.registry import POLICY_LOSSES
from rlhf.config.online import OnlineConfig
from rlhf.types import Batch, Loss, TokenScores, present


@dataclass
class PolicyObjective:
    config: OnlineConfig
    update: Batch  # the whole minibatch, of which each call gets a part
    kl_coeff: float  # 0 when the KL is in the reward
    entropy_coef: float

    def needed_rows(self) -> list[bool]:
        """The rest have a loss and a gradient of exactly 0."""
        batch, loss = self.update, POLICY_LOSSES[self.config.policy_loss_type]
        needed = batch.mask
        if loss.zero_without_advantage and not (self.kl_coeff or self.entropy_coef):
            needed = needed & (present(batch.advantages) != 0)
        if batch.imitation_weights is not None:
            needed = needed | (batch.imitation_weights != 0)
        return needed.any(-1).tolist()

    def __call__(self, batch: Batch, scores: TokenScores) -> Loss:
        log_probs, weights = present(scores.log_probs), present(batch.weights)
        # A step's first update is at the old policy, so it needs no pass of its own for that.
        old_log_probs = log_probs.detach() if batch.old_log_probs is None else batch.old_log_probs
        loss, clip_fraction = weighted_policy_loss(
            log_probs,
            old_log_probs,
            present(batch.advantages),
            self.config,
            mask=batch.mask,
            weights=weights,
            rollout_log_probs=batch.rollout_log_probs,
            selected=batch.selected,
        )
        tokens = int(self.update.mask.sum())
        metrics = {"policy_loss": loss, "clip_fraction": clip_fraction * batch.mask.sum() / tokens}
        if batch.rollout_log_probs is not None:
            gaps = masked.select((old_log_probs - batch.rollout_log_probs).abs(), batch.mask)
            metrics["sampler_gap"] = gaps.sum() / tokens
        if self.kl_coeff:
            kl = token_kl(
                self.config.kl_estimator_type, log_probs, present(batch.ref_log_probs), batch.mask
            )
            loss = loss + self.kl_coeff * (kl * weights).sum()
            metrics["kl"] = masked.row_mean(kl, batch.mask).sum() / int(
                self.update.mask.any(-1).sum()
            )
        if self.entropy_coef:
            loss = loss - self.entropy_coef * (present(scores.entropy) * weights).sum()
        if batch.imitation_weights is not None:
            loss = loss - (log_probs * batch.imitation_weights).sum()
        return Loss(loss, metrics)
