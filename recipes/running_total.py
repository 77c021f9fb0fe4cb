"""A task of two turns: add two numbers, then add a third that is told only afterwards."""

import random
import re
from itertools import product

from options import LORA, parse_options

from rlhf import GRPOConfig, RLHFOrchestrator

SETTINGS = {
    "max_steps": 12,
    "batch_size": 4,
    "max_turns": 2,
    "max_turn_length": 16,
    "max_completion_length": 64,
    "learning_rate": 2e-4,
    "kl_coeff": 0.0,
    "loss_reduction": "token_mean",
}


class RunningTotal:
    """Half a point for each turn whose last number is the total so far."""

    def reset(self, numbers: list[int]) -> None:
        self.total, self.to_come = sum(numbers[:2]), numbers[2:]

    def step(self, text: str) -> tuple[str, float, bool]:
        reward = 0.5 * (re.findall(r"\d+", text)[-1:] == [str(self.total)])
        if not self.to_come:
            return "", reward, True
        number, *self.to_come = self.to_come
        self.total += number
        return f"Now add {number} to that.", reward, False


lots = random.Random(0)
rows = [
    {"question": f"What is {a} + {b}?", "numbers": [a, b, lots.randrange(1, 10)]}
    for a, b in product(range(1, 30), repeat=2)
    if a <= b
]
lots.shuffle(rows)

options = parse_options(__doc__, makes_data=True)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "grpo",
    rows[64:],
    GRPOConfig(**SETTINGS | options.overrides),
    environment=RunningTotal,
    eval_data=rows[:64],
    resume_from_checkpoint=options.resume,
)
