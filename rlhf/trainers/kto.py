"""KTO: learning from replies that are labelled one by one."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms.preference_losses import kto_loss, kto_reference_point
from rlhf.config.offline import KTOConfig
from rlhf.data.dataset import TrainingData
from rlhf.runtime.batching import Cursor
from rlhf.trainers.evaluation import Values
from rlhf.trainers.offline import Measures, OfflineTrainer, wins
from rlhf.types import Batch, Group, present


class KTOTrainer(OfflineTrainer):
    method = "kto"
    config_class = KTOConfig
    need = "labelled"

    @property
    def needs_reference(self) -> bool:
        return True

    def collect(self, data: TrainingData, cursor: Cursor, record: dict[str, Any]) -> Batch:
        batch = super().collect(data, cursor, record)
        if len(batch) > 1 and self.reference is not None:
            mismatched = self._mismatched(batch)
            log_ratios = self.totals(self.scorer, mismatched) - self.totals(
                self.reference, mismatched
            )
            self.memory["z"] = kto_reference_point(
                log_ratios, self.memory.get("z"), self.args.kl_ema_decay
            )
        record["kl"] = self.memory.get("z", 0.0)
        return batch

    def _mismatched(self, batch: Batch) -> Batch:
        """Each prompt with the previous row's completion, as much of it as fits."""
        groups = []
        rotated = batch.completions[-1:] + batch.completions[:-1]
        for prompt, completion in zip(batch.prompts, rotated, strict=True):
            room = self.max_length and self.max_length - len(prompt)
            cut = replace(completion, ids=completion.ids[:room], trained=completion.mask[:room])
            groups.append(Group(prompt, [cut]))
        return Batch.of(groups)

    def measure(self, totals: Tensor, batch: Batch) -> Measures:
        config, z = self.args, self.memory.get("z", 0.0)
        log_ratios = totals - present(batch.ref_log_probs)
        desirable = torch.tensor([one.desirable for one in batch.completions], device=totals.device)
        loss = kto_loss(log_ratios, desirable, z, config.beta, config.lambda_d, config.lambda_u)
        margin = config.beta * torch.where(desirable, log_ratios - z, z - log_ratios).detach()
        return {"loss": loss, "label_accuracy": wins(margin)}

    def more_values(self, totals: Tensor, batch: Batch, groups: list[Group]) -> dict[str, Values]:
        """Data that came as pairs is also scored as DPO scores it, so that the two compare."""
        sources = [group.source_index for group in groups]
        chosen = [row for row in range(len(sources) - 1) if sources[row] == sources[row + 1]]
        if not chosen:
            return {}
        rewards = self.args.beta * (totals - present(batch.ref_log_probs))
        margins = rewards[chosen] - rewards[[row + 1 for row in chosen]]
        rows = [(sources[row], True) for row in chosen]
        return {
            name: dict(zip(rows, values.tolist(), strict=True))
            for name, values in (("accuracy", wins(margins)), ("margin", margins))
        }
