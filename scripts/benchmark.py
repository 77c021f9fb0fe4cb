"""Time rlhf and TRL on the same work, each in a process of its own.

    python scripts/benchmark.py --gsm8k gsm8k_train.jsonl --hh hh_helpful.jsonl

Both sides get the same model, rows, LoRA, dtype, threads and limits. TRL runs at the
fastest of its settings below; `--sweep` times them all. Run it on an idle machine.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

GROUP_SIZE = 8
PROMPTS = 2
COMPLETION_LIMIT = 256
PAIRS = 16
KL_WEIGHT = 0.1
LEARNING_RATE = 1e-5

# The first entry of each workload is the fastest that a sweep has found.
TRL_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "grpo": {
        "micro-batch 1, static cache": {"micro_batch": 1, "cache_implementation": "static"},
        "micro-batch 1": {"micro_batch": 1},
        "micro-batch 2": {"micro_batch": 2},
        "micro-batch 1, continuous batching": {
            "micro_batch": 1,
            "use_transformers_continuous_batching": True,
        },
    },
    "dpo": {
        "micro-batch 1": {"micro_batch": 1},
        "micro-batch 2": {"micro_batch": 2},
        "micro-batch 4": {"micro_batch": 4},
    },
}


def read_rows(workload: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    path, count = (options.gsm8k, PROMPTS) if workload == "grpo" else (options.hh, PAIRS)
    with Path(path).open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in islice(lines, count)]
    if workload == "grpo":
        return [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    # An explicit text prompt gives both sides the very same tokens.
    marker = "\n\nAssistant:"
    cuts = [row["chosen"].rindex(marker) + len(marker) for row in rows]
    return [
        {"prompt": row["chosen"][:cut], **{side: row[side][cut:] for side in row}}
        for row, cut in zip(rows, cuts, strict=True)
    ]


class Brevity:
    """A reward that varies within every group, and counts the tokens it is shown."""

    __name__ = "brevity"

    def __init__(self) -> None:
        self.tokens = 0

    def __call__(self, completion_ids: list[list[int]], completions: Any, **_: Any) -> list[float]:
        self.tokens += sum(map(len, completion_ids))
        return [-len(ids) / COMPLETION_LIMIT for ids in completion_ids]


def build_trl(workload: str, setting: str, shared: dict[str, Any], **arguments: Any) -> Any:
    import trl

    settings = dict(TRL_SETTINGS[workload][setting])
    micro_batch = settings.pop("micro_batch")
    rows = PROMPTS * GROUP_SIZE if workload == "grpo" else PAIRS
    settings |= shared | {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": "none",
    }
    if workload == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(**settings), **arguments)
    config = trl.GRPOConfig(
        num_generations=GROUP_SIZE, beta=KL_WEIGHT, loss_type="grpo", **settings
    )
    return trl.GRPOTrainer(args=config, **arguments)


def build_ours(workload: str, shared: dict[str, Any], **arguments: Any) -> Any:
    import rlhf

    if workload == "dpo":
        return rlhf.DPOTrainer(args=rlhf.DPOConfig(batch_size=PAIRS, **shared), **arguments)
    config = rlhf.GRPOConfig(
        batch_size=PROMPTS, group_size=GROUP_SIZE, kl_coeff=KL_WEIGHT, **shared
    )
    return rlhf.GRPOTrainer(args=config, **arguments)


def measure(workload: str, setting: str, options: argparse.Namespace) -> dict[str, float]:
    """Train in this process; only the steps are timed, not loading or saving."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

    class Stopwatch(TrainerCallback):
        seconds = 0.0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.seconds += time.perf_counter() - self.started

    torch.set_num_threads(options.threads)
    rows = read_rows(workload, options)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    stopwatch, reward = Stopwatch(), Brevity()
    arguments = {
        "model": AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype),
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_list(rows),
        "peft_config": LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        "callbacks": [stopwatch],
    }
    with tempfile.TemporaryDirectory() as folder:
        shared = {
            "output_dir": folder,
            "max_steps": options.steps,
            "learning_rate": LEARNING_RATE,
            "bf16": options.dtype == "bfloat16",
            "seed": options.seed,
        }
        if workload == "grpo":
            shared["max_completion_length"] = COMPLETION_LIMIT
            arguments["reward_funcs"] = reward
        else:
            shared["max_length"] = 2048
        if setting == "rlhf":
            build_ours(workload, shared, **arguments).train()
        else:
            use_cpu = {"use_cpu": not torch.cuda.is_available()}
            build_trl(workload, setting, shared | use_cpu, **arguments).train()

    tokens = reward.tokens
    if workload == "dpo":
        replies = [
            row[side] + tokenizer.eos_token for row in rows for side in ("chosen", "rejected")
        ]
        tokens = options.steps * sum(map(len, tokenizer(replies)["input_ids"]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    return {"seconds": stopwatch.seconds, "tokens": tokens, "peak_gb": peak / 1e9}


def measure_apart(workload: str, setting: str) -> dict[str, float]:
    command = [sys.executable, *sys.argv, "--only", workload, setting]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode:
        sys.exit(f"{workload}, {setting} failed:\n{child.stderr[-2000:]}")
    result: dict[str, float] = json.loads(child.stdout.splitlines()[-1])
    result["ms_per_token"] = 1000 * result["seconds"] / result["tokens"]
    name = setting if setting == "rlhf" else f"TRL, {setting}"
    print(
        f"| {workload} | {name} | {result['seconds']:.1f} | {result['tokens']} "
        f"| {result['ms_per_token']:.1f} | {result['peak_gb']:.2f} |",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gsm8k", help="GSM8K as JSON Lines; runs the GRPO workload")
    parser.add_argument("--hh", help="HH-RLHF as JSON Lines; runs the DPO workload")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sweep", action="store_true", help="time every TRL setting")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only[0], options.only[1], options)))
        return
    workloads = [name for name, path in (("grpo", options.gsm8k), ("dpo", options.hh)) if path]
    if not workloads:
        parser.error("give --gsm8k, --hh or both")

    print("| Work | Trainer | Seconds | Trained tokens | ms a token | Peak GB |")
    print("|---|---|---|---|---|---|")
    verdicts = []
    for workload in workloads:
        ours = measure_apart(workload, "rlhf")
        settings = list(TRL_SETTINGS[workload])[: None if options.sweep else 1]
        peers = [measure_apart(workload, setting) for setting in settings]
        peer = min(peers, key=lambda result: result["ms_per_token"])
        verdicts.append(
            f"{workload}: {peer['ms_per_token'] / ours['ms_per_token']:.2f}x TRL's speed "
            f"in {ours['peak_gb'] / peer['peak_gb']:.2f}x its memory"
        )
    print("", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
