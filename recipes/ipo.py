"""IPO on preference pairs: it aims at a fixed margin, so it overfits less than DPO."""

from options import LORA, parse_options

from rlhf import IPOConfig, RLHFOrchestrator

SETTINGS = {"batch_size": 8, "learning_rate": 2e-4, "beta": 0.1}

options = parse_options(__doc__)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "ipo",
    options.data,
    IPOConfig(**SETTINGS | options.overrides),
    eval_data=options.eval_data,
    resume_from_checkpoint=options.resume,
)
