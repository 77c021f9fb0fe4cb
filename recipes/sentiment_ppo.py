"""PPO steers distilgpt2 toward positive text, with a sentiment classifier as the reward model."""

import os
import random
from itertools import product

from options import LORA, parse_options

from rlhf import PPOConfig, RLHFOrchestrator

CLASSIFIER = os.environ.get("REWARD_MODEL", "distilbert-base-uncased-finetuned-sst-2-english")
SETTINGS = {
    "max_steps": 12,
    "batch_size": 32,
    "max_completion_length": 12,
    "ppo_epochs": 2,
    "learning_rate": 5e-4,
    "gamma": 1.0,
    "entropy_coef": 0.0,
    "whiten_rewards": True,
}

subjects = ["movie", "book", "meal", "hotel", "concert", "game", "show", "trip", "album", "lecture"]
openings = ["The", "This", "Their new", "Last night's", "I thought the", "Frankly, the"]
prompts = [
    " ".join(words) for words in product(openings, subjects, ["was", "is", "felt", "seemed"])
]
random.Random(0).shuffle(prompts)

options = parse_options(__doc__, model="distilgpt2", makes_data=True)
RLHFOrchestrator(options.model, peft_config=LORA).run_policy_optimization(
    "ppo",
    prompts[64:],
    PPOConfig(**SETTINGS | options.overrides),
    reward_model=CLASSIFIER,  # the reward is the log-odds of "positive"
    eval_data=prompts[:64],
    resume_from_checkpoint=options.resume,
)
