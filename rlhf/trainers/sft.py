"""Supervised fine-tuning."""

from torch import Tensor

from rlhf.config.offline import SFTConfig
from rlhf.trainers.offline import Measures, OfflineTrainer
from rlhf.types import Batch


class SFTTrainer(OfflineTrainer):
    method = "sft"
    config_class = SFTConfig
    need = "demonstrations"

    def shares(self, batch: Batch) -> Tensor:
        """Rows count by their length, which makes the loss a mean over tokens."""
        return batch.mask.sum(-1).float()

    def measure(self, totals: Tensor, batch: Batch) -> Measures:
        return {"loss": -totals / batch.mask.sum(-1)}
