"""Run by test_distributed.py, alone and under a launcher. Writes what each case came to."""

import json
import os
import sys
from pathlib import Path

from safetensors.torch import save_file

import rlhf
from tests import tiny

RANK = int(os.environ.get("RANK", "0"))
FOLDER = Path(sys.argv[1])
SGD = {"optim": "sgd", "max_tokens_per_pass": 30, "learning_rate": 1e-2}


@rlhf.register_advantage_estimator("halved")
def halved(token_level_rewards, response_mask, index, **kwargs):
    return (token_level_rewards.sum(-1, keepdim=True) * response_mask / 2,) * 2


@rlhf.register_policy_loss("plain")
def plain(log_probs, old_log_probs, advantages, config, loss_mask=None, rollout_logprobs=None):
    return -advantages * log_probs, 0.0


rlhf.register_method(
    "mine", rlhf.GRPOTrainer, advantage_estimator="halved", policy_loss_type="plain"
)


def orchestrator(with_lora=False):
    # Each process draws other weights; the main one's must win.
    model = tiny.make_model(seed=RANK)
    return rlhf.RLHFOrchestrator(
        model, tokenizer=tiny.make_tokenizer(), peft_config=tiny.lora() if with_lora else None
    )


def train(name, method, arguments=None, with_lora=False, **changes):
    run = tiny.small_run(method, output_dir=FOLDER / name, **SGD | changes) | (arguments or {})
    trained = orchestrator(with_lora)
    history = trained.run_policy_optimization(**run).history
    save_file(tiny.weights_of(trained.model), FOLDER / f"{name}-{RANK}.safetensors")
    return history


def logs_on_one_process(prompt, completion, completion_ids, log_metric):
    if prompt == tiny.PROMPTS[0]:
        log_metric("rare", 3)
    return tiny.varied_reward(completion_ids, completion)


def flat_but_for_one_prompt(prompt, completion, completion_ids):
    return tiny.varied_reward(completion_ids, completion) * (prompt == tiny.PROMPTS[0])


def raises_on_the_second(completion, trainer_state):
    if trainer_state.global_step and str(RANK + 1) == os.environ.get("WORLD_SIZE", "1"):
        raise ValueError("only here")
    return len(completion)


outcomes = {}
for name in ("dpo", "kto", "grpo", "dapo", "ppo"):
    outcomes[name] = train(name, name, with_lora=name in ("kto", "ppo"))
outcomes["plug-in"] = train("plug-in", "grpo", {"method": "mine"})
outcomes["metric"] = train("metric", "grpo", {"reward_fn": logs_on_one_process})
outcomes["filtered"] = train(
    "filtered", "grpo", {"reward_fn": flat_but_for_one_prompt}, zero_variance_filter=True
)
values = [{"prompt": "x" * (1 + value), "value": value} for value in range(9)]
outcomes["evaluation"] = orchestrator().evaluate(
    values, lambda completion, value: value, config={"max_completion_length": 2}
)
try:
    train("raises", "grpo", {"reward_fn": raises_on_the_second})
except rlhf.RLHFError as error:
    outcomes["failure"] = str(error)
(FOLDER / f"outcomes-{RANK}.json").write_text(json.dumps(outcomes))
