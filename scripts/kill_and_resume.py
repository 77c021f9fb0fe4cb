"""Kill runs with SIGKILL at random moments, resume them, and compare with an unbroken run.

    python scripts/kill_and_resume.py --kills 50

Runs are tiny and save every step. Half of the kills wait until a checkpoint is being written.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

STEPS = 12
SETTINGS: dict[str, dict[str, Any]] = {
    "dpo": {"lr_scheduler_type": "cosine", "warmup_steps": 2},
    "kto": {"kl_ema_decay": 0.5},
    "grpo": {"kl_target": 0.01, "kl_horizon": 10},
    "dapo": {"group_size": 2},
    "ppo": {
        "kl_target": 0.01,
        "kl_horizon": 10,
        "group_size": 2,
        "mini_batch_size": 4,
        "ppo_epochs": 2,
        "dynamic_sampling": "filter",
    },
}


def train(method: str, folder: Path, with_lora: bool) -> None:
    from rlhf import RLHFOrchestrator
    from rlhf.console import logger
    from rlhf.reporting import page
    from tests import tiny

    logger.setLevel("ERROR")
    page.chart = lambda name, logs: "data:,"  # drawing would take longer than training
    run = tiny.small_run(
        method, output_dir=folder, max_steps=STEPS, save_steps=1, **SETTINGS[method]
    )
    RLHFOrchestrator(
        tiny.make_model(),
        tokenizer=tiny.make_tokenizer(),
        peft_config=tiny.lora() if with_lora else None,
    ).run_policy_optimization(**run, resume_from_checkpoint=True)


def outcome(folder: Path) -> tuple[Any, ...]:
    """The final weights, the last checkpoint's every tensor, and each step's loss."""
    files = [*folder.glob("*.safetensors"), *folder.glob(f"checkpoint-{STEPS}/*.safetensors")]
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    losses = [(record["step"], record["loss"]) for record in records]
    return {file.relative_to(folder): file.read_bytes() for file in files}, losses


def is_saving(folder: Path) -> bool:
    return any(folder.glob(".partial-checkpoint-*"))


def kill_once(process: Any, folder: Path, lots: random.Random, *, in_save: bool) -> None:
    started = time.time()
    # config.yaml is written as a run begins, after the leftovers of the last kill are cleared.
    config = folder / "config.yaml"
    while process.is_alive() and not (config.exists() and config.stat().st_mtime > started):
        time.sleep(0.001)
    time.sleep(lots.uniform(0, 0.15))
    while in_save and process.is_alive() and not is_saving(folder):
        time.sleep(0.0005)
    time.sleep(lots.uniform(0, 0.003))
    process.kill()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50, help="shared between the five methods")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    lots = random.Random(options.seed)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["rlhf.orchestrator", "transformers.models.llama.modeling_llama"]
    )

    def start(*arguments: Any) -> Any:
        process = context.Process(target=train, args=arguments)
        process.start()
        return process

    def finish(*arguments: Any) -> tuple[Any, ...]:
        process = start(*arguments)
        process.join()
        if process.exitcode:
            sys.exit(f"{arguments} failed.")
        return outcome(arguments[1])

    kills = in_saves = runs = 0
    with tempfile.TemporaryDirectory() as scratch:
        while kills < options.kills:
            method, with_lora = list(SETTINGS)[runs % len(SETTINGS)], runs % 2 == 1
            unbroken, broken = (Path(scratch) / f"{runs}-{name}" for name in ("unbroken", "broken"))
            for _ in range(1 if options.kills < 10 else 3):
                if kills < options.kills:
                    process = start(method, broken, with_lora)
                    kill_once(process, broken, lots, in_save=kills % 2 == 0)
                    kills += process.exitcode == -9
                    in_saves += is_saving(broken)
            if finish(method, broken, with_lora) != finish(method, unbroken, with_lora):
                sys.exit(f"{method} differs from an unbroken run after a kill.")
            runs += 1
    print(f"{kills} kills, {in_saves} during a save: all {runs} runs ended bit-identical.")


if __name__ == "__main__":
    main()
