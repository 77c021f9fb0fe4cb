"""The classic recipe from one set of pairs: SFT, then a reward model, then PPO against it."""

from options import LORA, parse_options

from rlhf import PPOConfig, RewardConfig, RLHFOrchestrator, SFTConfig

PPO_SETTINGS = {
    "max_completion_length": 48,
    "learning_rate": 2e-4,
    "ppo_epochs": 1,
    "mini_batch_size": 8,
    "gamma": 1.0,
    "whiten_rewards": True,
}

options = parse_options(__doc__)
folder = options.output_dir or "runs/sft-reward-ppo"
shared = {"eval_data": options.eval_data, "resume_from_checkpoint": options.resume}


def stage_fields(name: str, **settings: object) -> dict[str, object]:
    """Return the config fields of one stage, which gets a folder of its own."""
    return {"batch_size": 16, **settings, **options.overrides, "output_dir": f"{folder}/{name}"}


orchestrator = RLHFOrchestrator(options.model, peft_config=LORA)
orchestrator.run_sft(options.data, SFTConfig(**stage_fields("sft")), **shared)
reward = orchestrator.run_reward_model_training(
    options.data, RewardConfig(**stage_fields("reward")), **shared
)
orchestrator.run_policy_optimization(
    "ppo",
    options.data,
    PPOConfig(**stage_fields("ppo", **PPO_SETTINGS)),
    reward_model=reward.output_dir,
    **shared,
)
