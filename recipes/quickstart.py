"""Teach a small chat model to add, with GRPO and LoRA. A few minutes on two CPU cores."""

import argparse
import json
import os
import random
import re
from pathlib import Path
from typing import Any

from peft import LoraConfig

from rlhf import GRPOConfig, RLHFOrchestrator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 100
SETTINGS: dict[str, Any] = {
    "batch_size": 4,
    "group_size": 8,
    "max_completion_length": 16,
    "learning_rate": 2e-4,
    "kl_coeff": 0.0,
    "loss_reduction": "token_mean",
}


def make_sums() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Training and held-out rows. If 3 + 4 is held out, so is 4 + 3."""
    lots = random.Random(0)
    pairs = [(a, b) for a in range(50) for b in range(a, 50)]
    lots.shuffle(pairs)
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
        for a, b in (lots.sample(pair, 2) for pair in pairs)
    ]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def is_correct(completion: str, answer: int, truncated: bool) -> float:
    numbers = re.findall(r"\d+", completion)
    return float(not truncated and numbers[-1:] == [str(answer)])


def show_answers(folder: str, step: int) -> None:
    lines = (Path(folder) / "samples.jsonl").read_text(encoding="utf-8").splitlines()
    samples = [
        one for one in map(json.loads, lines) if (one["split"], one["step"]) == ("eval", step)
    ]
    for sample in samples[:4]:
        verdict = "right" if sample["reward"] else "cut off" if sample["truncated"] else "wrong"
        print(f"  {sample['prompt'][0]['content']:<17} {sample['completion']!r} ({verdict})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--output-dir")
    parser.add_argument("--max-steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()

    train, held_out = make_sums()
    orchestrator = RLHFOrchestrator(
        options.model, peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )
    config = GRPOConfig(
        output_dir=options.output_dir, max_steps=options.max_steps, seed=options.seed, **SETTINGS
    )
    result = orchestrator.run_policy_optimization(
        "grpo", train, config, is_correct, eval_data=held_out
    )
    if int(os.environ.get("RANK", "0")):
        return

    print(
        "\nAn answer is scored right if it ends within 16 tokens and its last number is the sum."
        "\nMuch of the gain is learning to answer briefly, not learning to add."
    )
    print(f"\nBefore: {result.metrics['eval_reward_before']:.0%} of {HELD_OUT} held-out sums")
    show_answers(result.output_dir, 0)
    print(f"After: {result.metrics['eval_reward']:.0%}")
    show_answers(result.output_dir, options.max_steps)
    seconds = sum(record["seconds"] for record in result.history)
    print(f"\nTrained for {seconds:.0f} s. The adapter is in {result.output_dir}")


if __name__ == "__main__":
    main()
