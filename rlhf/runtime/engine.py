"""Running scorers over a batch: shared between processes, in passes that fit in memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlhf.config.base import TrainingConfig
from rlhf.console import logger
from rlhf.errors import TrainingError
from rlhf.models.scorer import Scorer
from rlhf.models.weights import trainable
from rlhf.runtime import memory, optimizers
from rlhf.runtime.batching import plan_passes
from rlhf.runtime.distributed import Cluster
from rlhf.types import Batch, Loss, Metrics, TokenScores, present

LossFunction = Callable[[Batch, TokenScores], Loss]
Result = TypeVar("Result")

_PASS_TOKENS = {"cpu": 512}
_DEFAULT_PASS_TOKENS = 4096
_INFERENCE_FACTOR = 4  # a pass that keeps no activations can be this much larger


class Learner:
    """A scorer that is being trained, with its optimizer and schedule."""

    def __init__(
        self, scorer: Scorer, config: TrainingConfig, learning_rate: float, steps: int
    ) -> None:
        self.scorer = scorer
        self.parameters = trainable(scorer)
        self.optimizer = optimizers.make_optimizer(self.parameters, config, learning_rate)
        self.scheduler = optimizers.make_scheduler(self.optimizer, config, steps)


@dataclass
class Objective:
    """What one learner minimizes in one update."""

    learner: str
    batch: Batch
    loss_of: LossFunction
    keep_groups: bool = False  # a pair's loss needs both of its rows in one pass
    needed: Sequence[bool] | None = None  # rows whose gradient is exactly 0 skip the model


class Engine:
    def __init__(self, cluster: Cluster, config: TrainingConfig) -> None:
        self.cluster, self.config = cluster, config
        self.pass_tokens = config.max_tokens_per_pass or _PASS_TOKENS.get(
            cluster.device.type, _DEFAULT_PASS_TOKENS
        )

    @torch.no_grad()
    def score(self, scorer: Scorer, batch: Batch) -> Tensor:
        """Log-probs or values, shaped like the mask, on the CPU of every process."""

        def run() -> dict[int, Tensor]:
            units = [[row] for row in self._my_rows(batch, batch.mask.any(1).tolist())]
            budget = self.pass_tokens * _INFERENCE_FACTOR
            found: dict[int, Tensor] = {}
            with scorer.running():
                for rows in plan_passes(batch, units, budget, packed=scorer.plan.packed):
                    scores = scorer(batch[rows])
                    values = present(
                        scores.values if scores.log_probs is None else scores.log_probs
                    )
                    found |= {row: one.clone() for row, one in zip(rows, values.cpu(), strict=True)}
            return found

        result = torch.zeros(batch.mask.shape)
        for found in self.cluster.each(lambda: self._within_memory(run)):
            for row, values in found.items():
                result[row, : len(values)] = values
        return result

    def accumulate(self, learner: Learner, objective: Objective) -> Metrics:
        """Leave the whole batch's gradient on the learner."""
        scorer, batch, keep_groups = learner.scorer, objective.batch, objective.keep_groups

        def run() -> Metrics:
            learner.optimizer.zero_grad()
            mine = self._my_rows(batch, objective.needed or [True] * len(batch), keep_groups)
            units = [[row] for row in mine]
            if keep_groups:
                units = [[mine[place] for place in group] for group in batch[mine].group_rows()]
            totals: dict[str, Any] = defaultdict(float, loss=0.0)
            with torch.enable_grad(), scorer.running(recompute=self.config.gradient_checkpointing):
                for rows in plan_passes(batch, units, self.pass_tokens, packed=scorer.plan.packed):
                    part = batch[rows]
                    loss = objective.loss_of(part.to(scorer.device), scorer(part))
                    loss.value.backward()
                    for name, value in {"loss": loss.value, **loss.metrics}.items():
                        totals[name] += value.detach().double()
            return {name: float(value) for name, value in totals.items()}

        shares = self.cluster.each(lambda: self._within_memory(run))
        for parameter in learner.parameters.values():
            if parameter.grad is None:  # skipping rows must equal computing their zeros
                parameter.grad = torch.zeros_like(parameter)
        self.cluster.sum_gradients(present(one.grad) for one in learner.parameters.values())
        names = dict.fromkeys(name for share in shares for name in share)
        return {name: sum(share.get(name, 0.0) for share in shares) for name in names}

    def clip(self, learner: Learner) -> float:
        """Returns the gradient's norm before clipping."""
        parameters = list(learner.parameters.values())
        norm = torch.nn.utils.get_total_norm([present(one.grad) for one in parameters])
        if self.config.max_grad_norm and math.isfinite(norm):
            torch.nn.utils.clip_grads_with_norm_(parameters, self.config.max_grad_norm, norm)
        return float(norm)

    def _my_rows(
        self, batch: Batch, needed: Sequence[bool], keep_groups: bool = False
    ) -> list[int]:
        """Groups stay on one process, to share their prompt, unless there are too few of them."""
        groups = [[row for row in group if needed[row]] for group in batch.group_rows()]
        groups = [group for group in groups if group]
        if len(groups) < self.cluster.size and not keep_groups:
            groups = [[row] for group in groups for row in group]
        costs = [
            len(batch.prompts[group[0]]) + sum(len(batch.completions[row].ids) for row in group)
            for group in groups
        ]
        mine = self.cluster.share_out(costs)[self.cluster.rank]
        return [row for number in mine for row in groups[number]]

    def _within_memory(self, run: Callable[[], Result]) -> Result:
        """Passes exchange nothing, so a process can start its own again without the others."""
        memory.trim_heap()
        while True:
            try:
                return run()
            except (RuntimeError, MemoryError) as error:
                if not memory.is_out_of_memory(error):
                    raise
            memory.release_all()
            if self.pass_tokens == 1:
                raise TrainingError(
                    "Out of memory with a single row in a pass. Set gradient_checkpointing=True, "
                    "train with LoRA, or lower max_length."
                )
            self.pass_tokens //= 2
            logger.warning(
                f"Out of memory: trying again with max_tokens_per_pass {self.pass_tokens}."
            )
