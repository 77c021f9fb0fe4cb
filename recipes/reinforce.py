"""REINFORCE with a learned baseline on maths problems."""

from options import LORA, parse_options

from rlhf import REINFORCEConfig, RLHFOrchestrator

SETTINGS = {
    "batch_size": 16,
    "max_completion_length": 256,
    "learning_rate": 2e-4,
    "baseline": "learned",
}

options = parse_options(__doc__)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "reinforce",
    options.data,
    REINFORCEConfig(**SETTINGS | options.overrides),
    eval_data=options.eval_data,
    resume_from_checkpoint=options.resume,
)
