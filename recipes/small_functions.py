"""GRPO on one-line Python functions, rewarded by running their tests. Needs bubblewrap."""

import random
from itertools import product

from options import LORA, parse_options

from rlhf import GRPOConfig, RLHFOrchestrator
from rlhf.rewards import CodeReward

SETTINGS = {
    "max_steps": 10,
    "batch_size": 4,
    "max_completion_length": 32,
    "learning_rate": 2e-4,
    "kl_coeff": 0.0,
    "loss_reduction": "token_mean",
}
TASKS = {
    "x plus {}": lambda x, n: x + n,
    "x minus {}": lambda x, n: x - n,
    "x times {}": lambda x, n: x * n,
    "the remainder of x divided by {}": lambda x, n: x % n,
    "the larger of x and {}": max,
    "whether x is greater than {}": lambda x, n: x > n,
}

rows = [
    {
        "question": f"Write a Python function f(x) that returns {task.format(n)}.",
        "tests": [f"assert f({x}) == {TASKS[task](x, n)}" for x in (1, n, n + 1, 97)],
    }
    for task, n in product(TASKS, range(2, 40))
]
random.Random(0).shuffle(rows)

options = parse_options(__doc__, makes_data=True)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "grpo",
    rows[60:],
    GRPOConfig(**SETTINGS | options.overrides),
    CodeReward(),
    eval_data=rows[:60],
    resume_from_checkpoint=options.resume,
)
