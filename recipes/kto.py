"""KTO on replies labelled good or bad. Pairs work too."""

from options import LORA, parse_options

from rlhf import KTOConfig, RLHFOrchestrator

SETTINGS = {"batch_size": 16, "learning_rate": 2e-4, "beta": 0.1}

options = parse_options(__doc__)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "kto",
    options.data,
    KTOConfig(**SETTINGS | options.overrides),
    eval_data=options.eval_data,
    resume_from_checkpoint=options.resume,
)
