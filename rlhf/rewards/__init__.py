"""The built-in rewards. Each is an ordinary hook; names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlhf.rewards.classifier import ClassifierReward
    from rlhf.rewards.code import CodeReward
    from rlhf.rewards.judge import JudgeReward
    from rlhf.rewards.maths import math_reward
    from rlhf.rewards.process import ProcessReward
    from rlhf.rewards.puzzles import Puzzles
    from rlhf.rewards.text import (
        exact_match_reward,
        format_reward,
        length_reward,
        regex_reward,
        repetition_reward,
    )

_MODULE_OF = {
    "ClassifierReward": "classifier",
    "CodeReward": "code",
    "JudgeReward": "judge",
    "ProcessReward": "process",
    "Puzzles": "puzzles",
    "exact_match_reward": "text",
    "format_reward": "text",
    "length_reward": "text",
    "math_reward": "maths",
    "regex_reward": "text",
    "repetition_reward": "text",
}

__all__ = [
    "ClassifierReward",
    "CodeReward",
    "JudgeReward",
    "ProcessReward",
    "Puzzles",
    "exact_match_reward",
    "format_reward",
    "length_reward",
    "math_reward",
    "regex_reward",
    "repetition_reward",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'rlhf.rewards' has no attribute {name!r}")
    return getattr(import_module(f"rlhf.rewards.{_MODULE_OF[name]}"), name)
