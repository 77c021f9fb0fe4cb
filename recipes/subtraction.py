"""Make a small chat model better at subtraction, with GRPO and LoRA.

Replies have ample room, in training and in both evaluations, so a gain does not come from learning
to stop in time. `states_answer` shows that it does not come from where the answer is put, either.
"""

import random
import re
from typing import Any

from options import LORA, parse_options

from rlhf import GRPOConfig, RLHFOrchestrator

HELD_OUT = 200
SETTINGS = {
    "max_steps": 40,
    "batch_size": 8,
    "group_size": 8,
    "max_completion_length": 128,
    "learning_rate": 2e-4,
    "kl_coeff": 0.0,
}


def make_differences() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the training rows and the held-out rows. No question holds its own answer."""
    pairs = [(a, b) for a in range(10, 50) for b in range(1, a) if a != 2 * b]
    random.Random(0).shuffle(pairs)
    rows = [{"question": f"What is {a} - {b}?", "answer": a - b} for a, b in pairs]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def numbers_in(text: str) -> list[float]:
    """Return the text's numbers. A minus that follows a digit subtracts, and is not a sign."""
    return [float(number) for number in re.findall(r"(?:(?<!\d)-)?\d+(?:\.\d+)?", text)]


def is_correct(completion: str, answer: int, truncated: bool) -> float:
    """Return 1 if the reply has ended and its last number is the difference."""
    return float(not truncated and numbers_in(completion)[-1:] == [answer])


def states_answer(completion: str, answer: int) -> float:
    """Return 1 if the difference is anywhere in the reply, even one that was cut off."""
    return float(answer in numbers_in(completion))


if __name__ == "__main__":
    options = parse_options(__doc__, makes_data=True)
    train, held_out = make_differences()
    RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
        "grpo",
        train,
        GRPOConfig(**SETTINGS | options.overrides),
        is_correct,
        eval_data=held_out,
        metric_fn=states_answer,
        resume_from_checkpoint=options.resume,
    )
