import json
import random
import re
from pathlib import Path

import pytest

from rlhf import (
    DPOConfig,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    OnlineDPOConfig,
    PPOConfig,
    RLHFOrchestrator,
    SimPOConfig,
)
from rlhf.reporting.diagnosis import Trace, diagnose, falling_reward
from tests.tiny import EOS, PROMPTS, FixedSampler, read_lines, small_run, varied_reward

CONFIG = GRPOConfig()
HEALTHY = {
    "reward": lambda step: step / 40,
    "flat_group_share": lambda step: 0.3,
    "truncated_share": lambda step: 0.9 * 0.8**step,
    "entropy": lambda step: 1.5 * 0.95**step,
    "kl": lambda step: step / 100,
    "completion_length": lambda step: 100 + step,
    "explained_variance": lambda step: step / 50 - 0.2,
    "chosen_reward": lambda step: -0.2,
}


def held_out(*rewards):
    return [
        {"step": 20 * number, "eval_reward": reward, "eval_reward_low": reward - 0.1}
        for number, reward in enumerate(rewards)
    ]


def signs(config, evaluations=(), **changes):
    """Every sign that shows at any of 40 steps."""
    history, found = [], {}
    for step in range(1, 41):
        history.append(
            {"step": step} | {name: curve(step) for name, curve in (HEALTHY | changes).items()}
        )
        so_far = [record for record in evaluations if record["step"] <= step]
        found |= dict(diagnose(Trace(history, so_far, config)))
    return found


@pytest.mark.parametrize(
    ("name", "config", "changes"),
    [
        ("flat_groups", GRPOConfig(), {"flat_group_share": lambda step: 0.95}),
        ("cut_off", GRPOConfig(), {"truncated_share": lambda step: 0.7}),
        ("falling_reward", GRPOConfig(), {"reward": lambda step: -step / 40 + step % 3 / 10}),
        (
            "falling_reward",
            GRPOConfig(),
            {"evaluations": held_out(0.6, 0.4), "reward": lambda step: -step},
        ),
        ("falling_reward", GRPOConfig(), {"reward": lambda step: 1 - abs(step - 20) / 20}),
        ("entropy_collapse", GRPOConfig(), {"entropy": lambda step: 0.8**step}),
        ("kl_runaway", GRPOConfig(), {"kl": lambda step: 1.2**step / 100}),
        ("overfitting", GRPOConfig(), {"evaluations": held_out(0.2, 0.6, 0.4)}),
        ("length_explosion", GRPOConfig(), {"completion_length": lambda step: 20 + 5 * step}),
        ("entropy_collapse", OnlineDPOConfig(), {"entropy": lambda step: 0.8**step}),
        ("kl_runaway", OnlineDPOConfig(), {"kl": lambda step: 1.2**step / 100}),
        ("overfitting", OnlineDPOConfig(), {"evaluations": held_out(0.2, 0.6, 0.4)}),
        ("length_explosion", OnlineDPOConfig(), {"completion_length": lambda step: 20 + 5 * step}),
        ("blind_critic", PPOConfig(), {"explained_variance": lambda step: -0.1}),
        ("chosen_falling", DPOConfig(), {"chosen_reward": lambda step: -step / 10}),
    ],
)
def test_each_sign_trips_alone_and_names_a_field_to_change(name, config, changes):
    found = signs(config, **changes)
    assert list(found) == [name]
    fields = re.findall(r"\b[a-z]+(?:_[a-z]+)+", found[name])
    assert fields and set(fields) <= config.to_dict().keys()


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (PPOConfig(), {"evaluations": held_out(0.2, 0.6, 0.55)}),
        (GRPOConfig(), {"evaluations": held_out(0.6, 0.4), "reward": lambda step: 0.5}),
        (GRPOConfig(prompt_order="pass_rate"), {"reward": lambda step: 1 - step / 80}),
        (GRPOConfig(), {"reward": lambda step: None if step % 2 else float("nan")}),
        (GRPOConfig(), {"flat_group_share": lambda step: step % 2}),
        (DPOConfig(), {}),
        (SimPOConfig(), {"chosen_reward": lambda step: -40}),
        (KTOConfig(), {"kl": lambda step: 1.2**step}),
    ],
)
def test_what_only_looks_like_a_sign_trips_nothing(config, changes):
    assert signs(config, **changes) == {}


def test_a_recorded_collapse_is_called_falling():
    """RLOO on the study's task, at over three times the best learning rate."""
    percents = [34, 27, 24, 15, 16, 14, 21, 12, 16, 11, 10, 9, 11, 6, 16, 10, 6, 2, 9, 5]
    history = [{"reward": percent / 100} for percent in percents]
    assert "from 0.232 to 0.084" in falling_reward(Trace(history, [], CONFIG))


@pytest.mark.parametrize("chance", [0.02, 0.5, 0.98])
def test_a_reward_that_is_only_noisy_is_not_called_falling(chance):
    rng = random.Random(0)
    for _ in range(5):
        history = [
            {"reward": sum(rng.random() < chance for _ in range(16)) / 16} for _ in range(300)
        ]
        traces = (Trace(history[:step], [], CONFIG) for step in range(300))
        assert not any(map(falling_reward, traces))


def test_a_recorded_quickstart_trips_nothing():
    history = json.loads(Path(__file__).with_name("quickstart_metrics.json").read_text())
    assert len(history) == 30
    for step in range(1, 31):
        assert not list(diagnose(Trace(history[:step], [], GRPOConfig())))


def test_a_run_gives_each_warning_once_even_across_a_resume(model_folder, caplog):
    for steps in (11, 13):
        run = small_run("grpo", max_steps=steps, output_dir="run", max_completion_length=2)
        RLHFOrchestrator(model_folder).run_policy_optimization(
            **run | {"reward_fn": lambda completion: 1}, resume_from_checkpoint=True
        )
    logged = [(warning["step"], warning["name"]) for warning in read_lines("run/warnings.jsonl")]
    assert logged == [(1, "cut_off"), (10, "constant <lambda>"), (10, "flat_groups")]
    assert caplog.text.count("Nearly all groups are flat") == 1
    assert "Nearly all groups are flat" in Path("run/report.html").read_text()


def test_real_dpo_that_sinks_its_chosen_answers_is_told_so(model_folder, caplog):
    run = small_run("dpo", max_steps=15, learning_rate=0.3)
    RLHFOrchestrator(model_folder).run_policy_optimization(**run)
    assert "pushing the chosen answers down too" in caplog.text


@pytest.mark.parametrize(("cut", "said"), [(0, ""), (2, "note"), (3, "warning")])
def test_cut_off_replies_are_mentioned_at_the_first_step(model_folder, caplog, cut, said):
    config = small_run("grpo", max_steps=1, output_dir="run")["config"]
    trainer = GRPOTrainer(model_folder, varied_reward, args=config, train_dataset=PROMPTS)
    trainer.sampler = FixedSampler([[10, 11]] * cut + [[12, EOS]] * (3 - cut))
    trainer.train()
    assert ("67% of the first step's completions" in caplog.text) == (said == "note")
    assert ("Most completions are cut off (100%)" in caplog.text) == (said == "warning")
    assert caplog.text.count("cut off") == bool(said)
