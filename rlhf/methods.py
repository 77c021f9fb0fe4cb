"""The one table of methods."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlhf.algorithms.registry import Registry
from rlhf.config.base import TrainingConfig
from rlhf.config.convert import as_config
from rlhf.errors import ConfigError
from rlhf.trainers.base import Trainer
from rlhf.trainers.kto import KTOTrainer
from rlhf.trainers.online import OnlineTrainer
from rlhf.trainers.policy_gradient import (
    DAPOTrainer,
    GRPOTrainer,
    PPOTrainer,
    REINFORCETrainer,
    VAPOTrainer,
)
from rlhf.trainers.preference import DPOTrainer, IPOTrainer, SimPOTrainer
from rlhf.trainers.reward import RewardTrainer
from rlhf.trainers.sft import SFTTrainer


@dataclass(frozen=True)
class Method:
    name: str
    trainer: type[Trainer]
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_online(self) -> bool:
        return issubclass(self.trainer, OnlineTrainer)

    def configure(self, given: Any = None) -> TrainingConfig:
        return as_config(self.trainer.config_class, given, self.defaults)

    def build(
        self, model: Any, config: Any, online: Mapping[str, Any], **arguments: Any
    ) -> Trainer:
        """`online` holds the arguments that only online methods take."""
        given = {name: value for name, value in online.items() if value is not None}
        if given and not self.is_online:
            raise ConfigError(
                f"{self.name} learns from the data's replies and would ignore a reward, a metric "
                "hook, tools or an environment. Remove them, or choose an online method such as "
                "grpo."
            )
        arguments |= given
        trainer = self.trainer(model, args=self.configure(config), **arguments)
        trainer.method = self.name
        return trainer


_TOKEN_MEAN = {"loss_reduction": "token_mean"}
_BUILT_IN = (
    Method("sft", SFTTrainer),
    Method("reward_model", RewardTrainer),
    Method("dpo", DPOTrainer),
    Method("ipo", IPOTrainer),
    Method("simpo", SimPOTrainer),
    Method("kto", KTOTrainer),
    Method("grpo", GRPOTrainer),
    Method("dapo", DAPOTrainer),
    Method("vapo", VAPOTrainer),
    Method("ppo", PPOTrainer),
    Method("reinforce", REINFORCETrainer),
    Method("rloo", GRPOTrainer, {"advantage_estimator": "rloo", "kl_coeff": 0.001, **_TOKEN_MEAN}),
    Method(
        "reinforce++",
        GRPOTrainer,
        {
            "advantage_estimator": "reinforce++",
            "kl_coeff": 0.001,
            "kl_estimator_type": "k1",
            "use_kl_in_reward": True,
            **_TOKEN_MEAN,
        },
    ),
    Method(
        "gspo",
        GRPOTrainer,
        {"policy_loss_type": "gspo", "clip_ratio": 3e-4, "eps_clip_high": 4e-4, "kl_coeff": 0.0},
    ),
    Method("sapo", GRPOTrainer, {"policy_loss_type": "sapo", "kl_coeff": 0.0}),
    Method("cispo", GRPOTrainer, {"policy_loss_type": "cispo", "kl_coeff": 0.0, **_TOKEN_MEAN}),
)

METHODS: Registry[Method] = Registry("method")
for _method in _BUILT_IN:
    METHODS.add(_method.name, _method, built_in=True)


def register_method(name: str, trainer: type[Trainer] | str, **defaults: Any) -> None:
    """Make `name` a method: a trainer class or another method's name, with its own defaults."""
    if isinstance(trainer, str):
        base = METHODS[trainer]
        trainer, defaults = base.trainer, {**base.defaults, **defaults}
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        raise ConfigError(
            f"A method is built on one of rlhf's trainers or methods, not {trainer!r}."
        )
    method = Method(str(name).strip().lower(), trainer, defaults)
    method.configure()  # a misspelt default fails here, not in the middle of a recipe
    METHODS.add(name, method)
