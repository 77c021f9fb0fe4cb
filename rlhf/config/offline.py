"""Configs of the methods that read their completions from data."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from rlhf.config.base import TrainingConfig
from rlhf.config.schema import option
from rlhf.errors import ConfigError

_SMOOTHING = "The chance that a pair's label is wrong."


@dataclass(kw_only=True)
class OfflineConfig(TrainingConfig):
    """Fields of the methods that read their completions from data."""

    truncate: bool = option(False, "Cut replies to max_length instead of dropping their rows.")


@dataclass(kw_only=True)
class SFTConfig(OfflineConfig):
    """Supervised fine-tuning."""

    default_learning_rates: ClassVar[tuple[float, float]] = (2e-5, 2e-4)


@dataclass(kw_only=True)
class RewardConfig(OfflineConfig):
    """Training a reward model on pairs."""

    default_learning_rates: ClassVar[tuple[float, float]] = (1e-5, 2e-4)


@dataclass(kw_only=True)
class DPOConfig(OfflineConfig):
    """Direct preference optimization."""

    beta: float = option(0.1, "Higher keeps the policy closer to the reference.", above=0)
    loss_type: Literal["sigmoid", "hinge", "ipo"] = option("sigmoid", "The loss on the margin.")
    label_smoothing: float = option(0.0, _SMOOTHING, at_least=0, below=0.5)
    length_normalize: bool = option(False, "Divide each log-ratio by its reply's length.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing and self.loss_type != "sigmoid":
            raise ConfigError(
                f"label_smoothing is defined for loss_type 'sigmoid', not {self.loss_type!r}."
            )


@dataclass(kw_only=True)
class IPOConfig(DPOConfig):
    """Identity preference optimization: DPO with a squared loss."""

    loss_type: Literal["sigmoid", "hinge", "ipo"] = "ipo"


@dataclass(kw_only=True)
class SimPOConfig(OfflineConfig):
    """Simple preference optimization, which needs no reference."""

    beta: float = option(2.0, "The scale of the mean log-probability.", above=0)
    gamma: float = option(0.5, "The margin that the chosen reply should win by.", at_least=0)
    label_smoothing: float = option(0.0, _SMOOTHING, at_least=0, below=0.5)


@dataclass(kw_only=True)
class KTOConfig(OfflineConfig):
    """Kahneman-Tversky optimization, on replies labelled one by one."""

    beta: float = option(0.1, "Higher keeps the policy closer to the reference.", above=0)
    lambda_d: float = option(1.0, "The weight of desirable rows.", at_least=0)
    lambda_u: float = option(1.0, "The weight of undesirable rows.", at_least=0)
    kl_ema_decay: float = option(
        0.99, "The old value's weight in the reference point. 0 is the paper.", at_least=0, below=1
    )
