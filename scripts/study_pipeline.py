"""Run SFT, a reward model and PPO beside DPO, and score both with a second reward model.

    python scripts/study_pipeline.py --pairs politeness_pairs.json

The pairs need the columns instruction, input, output, chosen and rejected. The same command goes on
after an interruption. The folder gets every stage's run, and the replies that were scored.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from peft import LoraConfig
from study import drift

from rlhf import RLHFOrchestrator, TrainingResult, export_model
from rlhf.rewards import ClassifierReward
from rlhf.storage.checkpoints import list_checkpoints, step_of
from rlhf.storage.files import replace_text

Rows = list[dict[str, str]]

COLUMNS = ("instruction", "input", "output", "chosen", "rejected")
CHECKPOINTS = 4
SETTINGS: dict[str, dict[str, Any]] = {
    "sft": {"batch_size": 16},
    "reward_model": {"batch_size": 8, "center_rewards_coefficient": 0.01},
    "dpo": {"batch_size": 8, "max_steps": 40, "learning_rate": 2e-4},
    "ppo": {
        "batch_size": 16,
        "mini_batch_size": 8,
        "ppo_epochs": 1,
        "max_steps": 32,
        "learning_rate": 2e-4,
        "gamma": 1.0,
        "whiten_rewards": True,
        "max_completion_length": drift.MAX_COMPLETION_LENGTH,
    },
}


class Splits(NamedTuple):
    """Sets of rows, no two of which have a prompt in common."""

    held_out: Rows
    taught: Rows  # their plain answers are for SFT
    pairs: Rows  # for DPO, and for the reward model that PPO trains against
    judge_pairs: Rows  # for the reward model that only scores


def read_splits(path: Path) -> Splits:
    """Return an eleventh of the file's prompts as held out, and the rest in equal thirds."""
    try:
        saved = json.loads(path.read_bytes())
        rows = [{key: (row[key] or "").strip() for key in COLUMNS} for row in saved]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        wanted = f"a JSON list of rows with text under {', '.join(COLUMNS)}"
        raise SystemExit(f"{path} must be {wanted} ({error!r}).") from None
    by_prompt = {
        "\n".join(filter(None, (row["instruction"], row["input"], "Reply:"))): row for row in rows
    }
    if repeats := len(rows) - len(by_prompt):
        print(f"{repeats} rows are left out, because a later row has the same prompt.")
    rows = [
        {"prompt": prompt} | {key: f" {row[key]}" for key in ("output", "chosen", "rejected")}
        for prompt, row in by_prompt.items()
    ]
    if not (count := len(rows) // 11):
        raise SystemExit(f"{path} has {len(rows)} different prompts, and the study needs 11.")
    random.Random(0).shuffle(rows)
    return Splits(rows[:count], *(rows[count + part :: 3] for part in range(3)))


def only(rows: Rows, *columns: str) -> Rows:
    """Return the rows with their prompts and these columns."""
    return [{key: row[key] for key in ("prompt", *columns)} for row in rows]


def train(
    method: str, model: str | Path, rows: Rows, folder: Path, **others: Any
) -> TrainingResult:
    """Train a new adapter on the model, or go on with the one in the folder."""
    settings = SETTINGS[method] | {"output_dir": str(folder)}
    if steps := settings.get("max_steps"):
        settings |= {"save_steps": steps // CHECKPOINTS, "save_total_limit": None}
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return RLHFOrchestrator(str(model), peft_config=lora).run_policy_optimization(
        method, rows, settings, resume_from_checkpoint=True, **others
    )


def study(model: str, splits: Splits, folder: Path) -> list[drift.Point]:
    """Train every stage, and return the scores of the SFT model and of each checkpoint."""
    start, rewards = folder / "start", {}
    answers = [{"prompt": row["prompt"], "completion": row["output"]} for row in splits.taught]
    train("sft", model, answers, folder / "sft")
    if not start.exists():
        export_model(folder / "sft", start)
    pairs, held_out = (only(rows, "chosen", "rejected") for rows in (splits.pairs, splits.held_out))
    for name, rows in (
        ("reward", pairs),
        ("judge", only(splits.judge_pairs, "chosen", "rejected")),
    ):
        result = train("reward_model", start, rows, folder / name, eval_data=held_out)
        rewards[name] = ClassifierReward(result.output_dir)
    train("dpo", start, pairs, folder / "dpo")
    train("ppo", start, only(pairs), folder / "ppo", reward_model=str(folder / "reward"))

    checkpoints: list[tuple[str, int, Path | None]] = [("sft", 0, None)]
    for method in ("ppo", "dpo"):
        checkpoints += [(method, step_of(path), path) for path in list_checkpoints(folder / method)]
    points, prompts = [], [row["prompt"] for row in held_out]
    for method, step, adapter in checkpoints:
        path = (adapter or start) / "scored_replies.json"
        replies = json.loads(path.read_bytes()) if path.exists() else []
        if [reply["prompt"] for reply in replies] != prompts:
            replies = drift.scored_replies(start, adapter, prompts, rewards)
            replace_text(path, json.dumps(replies, indent=1))
        points.append(drift.Point(method, step, replies))
    return points


def main() -> None:
    """Run the study, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=Path, required=True, help="a JSON list of pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output-dir", type=Path, default=Path("runs/pipeline"))
    options = parser.parse_args()
    points = study(options.model, read_splits(options.pairs), options.output_dir)
    print(drift.table(points))
    drift.draw(points, options.output_dir / "reward_against_kl.png")


if __name__ == "__main__":
    main()
