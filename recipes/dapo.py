"""DAPO on maths problems. A prompt whose samples all get the same reward is replaced."""

from options import LORA, parse_options

from rlhf import DAPOConfig, RLHFOrchestrator

SETTINGS = {"batch_size": 4, "group_size": 8, "max_completion_length": 256, "learning_rate": 2e-4}

options = parse_options(__doc__)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "dapo",
    options.data,
    DAPOConfig(**SETTINGS | options.overrides),
    eval_data=options.eval_data,
    resume_from_checkpoint=options.resume,
)
