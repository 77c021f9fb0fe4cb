"""SimPO on preference pairs, with no reference model."""

from options import LORA, parse_options

from rlhf import RLHFOrchestrator, SimPOConfig

SETTINGS = {"batch_size": 8, "learning_rate": 2e-4, "beta": 2.0, "gamma": 0.5}

options = parse_options(__doc__)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "simpo",
    options.data,
    SimPOConfig(**SETTINGS | options.overrides),
    eval_data=options.eval_data,
    resume_from_checkpoint=options.resume,
)
