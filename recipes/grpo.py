"""GRPO on maths problems such as GSM8K, rewarded by the built-in answer checker."""

from options import LORA, parse_options

from rlhf import GRPOConfig, RLHFOrchestrator

SETTINGS = {
    "batch_size": 2,
    "group_size": 8,
    "max_completion_length": 256,
    "learning_rate": 2e-4,
    "kl_coeff": 0.0,
    "loss_reduction": "token_mean",
}

options = parse_options(__doc__)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "grpo",
    options.data,
    GRPOConfig(**SETTINGS | options.overrides),
    eval_data=options.eval_data,
    resume_from_checkpoint=options.resume,
)
