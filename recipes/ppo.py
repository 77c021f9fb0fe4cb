"""PPO on maths problems. The critic is a second adapter on the same base weights."""

from options import LORA, parse_options

from rlhf import PPOConfig, RLHFOrchestrator

SETTINGS = {
    "batch_size": 16,
    "max_completion_length": 256,
    "learning_rate": 2e-4,
    "ppo_epochs": 1,
    "mini_batch_size": 8,
    "gamma": 1.0,
}

options = parse_options(__doc__)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "ppo",
    options.data,
    PPOConfig(**SETTINGS | options.overrides),
    eval_data=options.eval_data,
    resume_from_checkpoint=options.resume,
)
