"""One timed run of rlhf or TRL, in this process. Only the steps count, not loading or saving."""

import argparse
import resource
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

from benchmarks.workloads import Rows, Workload, quickstart, read_rows

KL_WEIGHT = 0.1
GOAL = 0.6


class Stopwatch(TrainerCallback):
    seconds, steps = 0.0, 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += time.perf_counter() - self.started
        self.steps += 1


class UntilGoal(TrainerCallback):
    """After each step, off the clock, both sides are scored by the same plain `generate`."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        task = quickstart()
        self.rows, self.is_correct = task["make_sums"]()[1], task["is_correct"]
        self.tokenizer, self.limit, self.accuracy = tokenizer, limit, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        prompts = self.tokenizer.apply_chat_template(
            [row["prompt"] for row in self.rows],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            tokenizer_kwargs={"padding_side": "left"},
        ).to(model.device)
        ids = model.generate(**prompts, max_new_tokens=self.limit, do_sample=False, use_cache=True)
        replies = ids[:, prompts["input_ids"].shape[1] :].tolist()
        scores = [
            self.score(reply, row["answer"]) for reply, row in zip(replies, self.rows, strict=True)
        ]
        self.accuracy = sum(scores) / len(scores)
        control.should_training_stop |= self.accuracy >= GOAL

    def score(self, ids: list[int], answer: int) -> float:
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return self.is_correct(text, answer, self.tokenizer.eos_token_id not in ids)


class Recorder:
    """The reward, which also keeps what it is shown. Brevity varies within every group."""

    __name__ = "reward"

    def __init__(self, goal: UntilGoal | None) -> None:
        self.goal, self.steps = goal, []

    def __call__(self, prompts: Any, completion_ids: Any, **columns: Any) -> list[float]:
        self.steps.append(list(zip(prompts, completion_ids, strict=True)))
        if self.goal:
            return list(map(self.goal.score, completion_ids, columns["answer"]))
        return [-len(ids) / 256 + sum(ids) % 97 / 1000 for ids in completion_ids]


def _rows_a_step(work: Workload) -> int:
    return work.batch_size * (2 if work.method == "kto" else 1)


def build_trl(
    work: Workload, peer: dict[str, Any], shared: dict[str, Any], **arguments: Any
) -> Any:
    import trl

    settings = dict(peer)
    micro_batch = settings.pop("micro_batch")
    rows = _rows_a_step(work) * (work.group_size if work.is_online else 1)
    settings |= shared | {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": not torch.cuda.is_available(),
    }
    if work.is_online:
        objective = {"beta": KL_WEIGHT, "loss_type": "grpo"}
        settings |= {"beta": 0.0, "loss_type": "dapo"} if work.data == "sums" else objective
        settings["num_generations"] = work.group_size
    name = {"reward_model": "Reward"}.get(work.method, work.method.upper())
    return getattr(trl, f"{name}Trainer")(
        args=getattr(trl, f"{name}Config")(**settings), **arguments
    )


def build_ours(work: Workload, shared: dict[str, Any], **arguments: Any) -> Any:
    import rlhf

    settings = shared | {"batch_size": _rows_a_step(work)}
    if work.is_online:
        settings |= {"group_size": work.group_size, "kl_coeff": KL_WEIGHT}
        settings |= quickstart()["SETTINGS"] if work.data == "sums" else {}
        settings |= {"ppo_epochs": 1} if work.method == "ppo" else {}
    name = {"reward_model": "Reward"}.get(work.method, work.method.upper())
    trainer = getattr(rlhf, f"{name}Trainer")(args=settings, **arguments)
    if work.never_stops:
        trainer.encoder.stop_ids = frozenset()
    return trainer


def _tokens(work: Workload, rows: Rows, reward: Recorder, tokenizer: Any) -> list[list[Any]]:
    """Each step's (prompt ids, trained ids)."""
    if work.is_online:
        options = {"add_generation_prompt": True, "return_dict": False}
        return [
            [(tokenizer.apply_chat_template(prompt, **options), ids) for prompt, ids in step]
            for step in reward.steps
        ]
    sides = [side for side in ("chosen", "rejected", "completion") if side in rows[0]]
    texts = [(row["prompt"], row[side] + tokenizer.eos_token) for row in rows for side in sides]
    return [[tokenizer(list(pair))["input_ids"] for pair in texts]]


def measure(
    work: Workload, peer: dict[str, Any] | None, options: argparse.Namespace
) -> dict[str, Any]:
    rows = read_rows(work, vars(options).get(work.data))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    goal = UntilGoal(tokenizer, work.limit) if work.data == "sums" else None
    stopwatch, reward = Stopwatch(), Recorder(goal)
    is_scorer = work.method == "reward_model"
    auto = AutoModelForSequenceClassification if is_scorer else AutoModelForCausalLM
    torch.manual_seed(options.seed)
    model = auto.from_pretrained(
        options.model, dtype=options.dtype, **{"num_labels": 1} if is_scorer else {}
    )
    head = model.get_input_embeddings().weight.numel()
    body = sum(one.numel() for one in model.base_model.parameters()) - head
    task = "SEQ_CLS" if is_scorer else "CAUSAL_LM"
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task)
    arguments = {
        "model": model,
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_list(rows),
        "peft_config": lora if work.with_lora else None,
        "callbacks": [stopwatch, *filter(None, [goal])],
    }
    with tempfile.TemporaryDirectory() as folder:
        shared = {
            "output_dir": folder,
            "max_steps": work.steps,
            "learning_rate": quickstart()["SETTINGS"]["learning_rate"] if goal else 1e-5,
            "bf16": options.dtype == "bfloat16",
            "seed": options.seed,
        }
        shared |= {"max_completion_length": work.limit} if work.is_online else {"max_length": 2048}
        arguments |= {"reward_funcs": reward} if work.is_online else {}
        phases: dict[str, float] = {}
        if peer is None:
            history = build_ours(work, shared, **arguments).train().history
            names = [name for name in history[0] if name.startswith("seconds_")]
            phases = {name[8:]: sum(one.get(name, 0) for one in history) for name in names}
        else:
            build_trl(work, peer, shared, **arguments).train()

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    if goal and goal.accuracy < GOAL:
        raise SystemExit(f"Only {goal.accuracy:.0%} after {work.steps} steps.")
    return {
        "seconds": stopwatch.seconds,
        "steps": _tokens(work, rows, reward, tokenizer),
        "peak_gb": peak / 1e9,
        "phases": phases,
        "weights": [body, head],
    }
