"""VAPO on maths problems. The critic is a second adapter, warmed up before the policy moves."""

from options import LORA, parse_options

from rlhf import RLHFOrchestrator, VAPOConfig

SETTINGS = {
    "batch_size": 32,
    "group_size": 1,  # in docs/results.md, more prompts did better than groups
    "max_completion_length": 256,
    "learning_rate": 2e-4,
    "critic_warmup_steps": 5,
    "alpha": 1.0,  # the default suits replies of thousands of tokens
}

options = parse_options(__doc__)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "vapo",
    options.data,
    VAPOConfig(**SETTINGS | options.overrides),
    eval_data=options.eval_data,
    resume_from_checkpoint=options.resume,
)
