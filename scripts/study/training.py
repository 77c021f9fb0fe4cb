"""The starting model, and one run of a method from it."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, TrainerCallback

from rlhf import RLHFOrchestrator, TrainingResult
from rlhf.storage.files import staging
from study.scoring import replies, scores
from study.task import MAX_COMPLETION_LENGTH, TOKENIZER, Rows, is_right, splits
from study.variants import method_of, settings_of

STARTING_ACCURACY = 0.3
CURVE_POINTS = 10
KEPT_METRICS = ("entropy", "clip_fraction", "explained_variance")


class Run(NamedTuple):
    """What tells one run from another."""

    method: str
    seed: int
    learning_rate: float
    token_budget: int


class _StopWhen(TrainerCallback):
    def __init__(self, is_done: Callable[[int], bool]) -> None:
        self.is_done, self.has_stopped = is_done, False

    def on_step_end(self, _: object, state: Any, control: Any, **__: object) -> None:
        self.has_stopped = self.is_done(state.global_step)
        control.should_training_stop |= self.has_stopped


def _train_until(
    is_done: Callable[[int], bool],
    model: PreTrainedModel,
    method: str,
    rows: Rows,
    settings: dict[str, Any],
    reward: Callable[..., float] | None = None,
) -> TrainingResult:
    """Train the model in place, at a constant rate, until `is_done` holds for a step's number."""
    stop, orchestrator = _StopWhen(is_done), RLHFOrchestrator(model, tokenizer=TOKENIZER)
    with tempfile.TemporaryDirectory() as folder:
        settings = settings | {"output_dir": folder, "disable_tqdm": True, "bf16": False}
        settings |= {"lr_scheduler_type": "constant", "warmup_steps": 0, "max_steps": 5000}
        result = orchestrator.run_policy_optimization(
            method, rows, settings, reward, callbacks=[stop]
        )
    if not stop.has_stopped:
        raise RuntimeError(f"{method} ended short of its goal, after {len(result.history)} steps.")
    return result


def new_model() -> LlamaForCausalLM:
    """Return the study's model, untrained."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    # The defaults suit wider models and longer texts.
    sizes |= {"initializer_range": 0.07, "rope_parameters": {"rope_theta": 100.0}}
    ends = {"eos_token_id": TOKENIZER.eos_token_id, "pad_token_id": TOKENIZER.eos_token_id}
    config = LlamaConfig(vocab_size=len(TOKENIZER), num_hidden_layers=3, **sizes, **ends)
    return LlamaForCausalLM(config)


def make_starting_model(folder: Path) -> None:
    """Teach a new model by SFT until its samples have the starting accuracy, and save it."""
    model, accuracy = new_model(), 0.0

    def is_ready(step: int) -> bool:
        nonlocal accuracy
        # Accuracy stays low for long, and then rises by tens of points in a hundred steps.
        if step % (5 if accuracy > STARTING_ACCURACY / 3 else 100) == 0:
            found = replies(model, splits().validation, sample=True)
            accuracy = fmean(reply.right for reply in found)
        return accuracy >= STARTING_ACCURACY

    rows = [{key: row[key] for key in ("prompt", "completion")} for row in splits().taught]
    settings = {"learning_rate": 3e-3, "adam_beta2": 0.98, "batch_size": 16, "seed": 0}
    _train_until(is_ready, model, "sft", rows, settings)
    with staging(folder.parent, folder.name) as staged:
        model.save_pretrained(staged / "model")
        (staged / "model").rename(folder)


def score_start(start: Path) -> dict[str, float]:
    """Return the starting model's held-out scores."""
    return scores(LlamaForCausalLM.from_pretrained(start), splits().held_out, "before")


def measure(run: Run, start: Path, *, held_out: bool) -> dict[str, Any]:
    """Train from the starting model until the budget is sampled, and return the run's record.

    Its curve is the accuracy of the samples in each tenth of the budget, including those that
    dynamic sampling drops.
    """
    model, tokens = LlamaForCausalLM.from_pretrained(start), 0
    parts: list[list[float]] = [[] for _ in range(CURVE_POINTS)]

    def reward(completion: str, completion_ids: list[int], answer: str, truncated: bool) -> float:
        nonlocal tokens
        right = is_right(completion, answer, truncated)
        parts[min(tokens * CURVE_POINTS // run.token_budget, CURVE_POINTS - 1)].append(right)
        tokens += len(completion_ids)
        return right

    settings = settings_of(run.method) | {"learning_rate": run.learning_rate, "seed": run.seed}
    settings |= {"max_completion_length": MAX_COMPLETION_LENGTH, "sampler_batch_size": 128}
    rows = [{key: row[key] for key in ("prompt", "answer")} for row in splits().practised]
    history = _train_until(
        lambda _: tokens >= run.token_budget, model, method_of(run.method), rows, settings, reward
    ).history
    logged = {name: [step[name] for step in history if name in step] for name in KEPT_METRICS}
    return run._asdict() | {
        "sampled_tokens": tokens,
        "steps": len(history),
        "seconds": sum(record["seconds"] for record in history),
        "curve": [fmean(part) for part in parts],
        **{name: fmean(values) for name, values in logged.items() if values},
        **(scores(model, splits().held_out, "after") if held_out else {}),
    }
