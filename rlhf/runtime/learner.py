"""What is trained, and where its weights are while it trains."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from rlhf.config.base import TrainingConfig
from rlhf.errors import ConfigError
from rlhf.models.scorer import Scorer
from rlhf.models.weights import trainable
from rlhf.runtime import optimizers, sharding
from rlhf.runtime.distributed import Cluster


class Placement:
    """Gives each scorer the module that does its work: itself, or its sharded twin."""

    def __init__(self, cluster: Cluster, config: TrainingConfig) -> None:
        self.cluster = cluster
        self.is_sharded = cluster.size > 1 and (config.fsdp or cluster.wants_fsdp)
        if self.is_sharded and (config.load_in_4bit or config.optim.endswith("8bit")):
            raise ConfigError("fsdp does not work with load_in_4bit or an 8-bit optimizer.")
        self._twins: dict[Scorer, Scorer] = {}
        self._users = 0

    def worker(self, scorer: Scorer) -> Scorer:
        if self.is_sharded and scorer not in self._twins:
            self._twins[scorer] = sharding.sharded_twin(scorer, self.cluster)
        return self._twins.get(scorer, scorer)

    @property
    def is_in_use(self) -> bool:
        return bool(self._users)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Twins last for a run or an evaluation; between them the ordinary model may change."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._twins.clear()

    @torch.no_grad()
    def gather(self) -> None:
        """Bring the ordinary models up to date. Every process calls this together."""
        for scorer, twin in self._twins.items():
            shards = trainable(twin)
            for name, parameter in trainable(scorer).items():
                parameter.copy_(self.cluster.whole(shards[name]))


class Learner:
    """A scorer that is being trained, with its optimizer and schedule."""

    def __init__(
        self,
        scorer: Scorer,
        placement: Placement,
        config: TrainingConfig,
        learning_rate: float,
        steps: int,
        router_coef: float = 0.0,
    ) -> None:
        self.scorer, self.worker = scorer, placement.worker(scorer)
        self.cluster, self.router_coef = placement.cluster, router_coef
        self.parameters = trainable(self.worker)
        self.optimizer = optimizers.make_optimizer(self.parameters, config, learning_rate)
        self.scheduler = optimizers.make_scheduler(self.optimizer, config, steps)

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """Whole, and on the main process alone. If sharded, every process calls this together."""
        tensors = {}
        for name, parameter in self.parameters.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                whole = self.cluster.whole(torch.as_tensor(value))
                if self.cluster.is_main:
                    # 8-bit states share their lookup tables, and safetensors refuses that.
                    tensors[f"{name}/{key}"] = whole.to("cpu", copy=key.startswith("qmap"))
        return tensors

    @torch.no_grad()
    def restore(self, optimizer_tensors: Mapping[str, Tensor]) -> None:
        """Once the scorer has its saved weights."""
        if self.worker is not self.scorer:
            for name, saved in trainable(self.scorer).items():
                self.parameters[name].copy_(sharding.placed_like(saved, self.parameters[name]))
        for path, value in optimizer_tensors.items():
            name, key = path.rsplit("/", 1)
            parameter = self.parameters[name]
            is_count = value.dtype == torch.int64  # bitsandbytes counts steps in a plain integer
            self.optimizer.state[parameter][key] = (
                int(value) if is_count else sharding.placed_like(value, parameter)
            )
