"""Online updates against a plain computation of the same formulas."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close

import rlhf
from rlhf.config.online import DynamicSampling
from rlhf.rollouts.groups import sample_dynamically
from rlhf.types import Completion, Group, Prompt
from tests.tiny import (
    EOS,
    PROMPTS,
    FixedSampler,
    Gradients,
    lora,
    make_model,
    make_tokenizer,
    plain_log_probs,
    same_weights,
    small_run,
    varied_reward,
    weights_of,
)

ROWS = [[40, 41, EOS], [50, EOS], [60, 61, 62, 63, 64]]  # the last is truncated


def trainer_on_rows(rewards, trainer_class=rlhf.GRPOTrainer, model=None, **changes):
    config = {
        "batch_size": 1,
        "group_size": 3,
        "max_steps": 1,
        "max_completion_length": 5,
        "max_grad_norm": 0,
    }
    gradients = Gradients()
    trainer = trainer_class(
        model or make_model(),
        lambda completions: rewards,
        args=config | {"kl_coeff": 0.0, "loss_reduction": "token_mean"} | changes,
        train_dataset=["Hi"],
        processing_class=make_tokenizer(),
        callbacks=[gradients],
    )
    trainer.sampler = FixedSampler(ROWS)
    return trainer, gradients


def assert_gradient_of(loss_of, gradients):
    """`loss_of` gets each row's log-probs under the starting model."""
    model, prompt = make_model(), make_tokenizer()("Hi")["input_ids"]
    loss_of([plain_log_probs(model, prompt, row) for row in ROWS]).backward()
    assert_close(
        gradients.seen[0],
        {name: weight.grad for name, weight in model.named_parameters()},
        atol=2e-5,
        rtol=1e-3,
    )


def weighted(advantages, tokens):
    return lambda rows: (
        -sum((advantage * row).sum() for advantage, row in zip(advantages, rows, strict=True))
        / tokens
    )


@pytest.mark.parametrize(
    ("rewards", "changes", "advantages", "tokens"),
    [
        ([1, 2, 6], {}, [-2, -1, 3], 10),
        ([-1, -3, None], {}, [1, -1, 0], 5),
        ([1, 2, 3], {}, [-1, 0, 1], 10),  # a row that skips the model still counts
        ([1, 2, 6], {"apply_overlong_filtering": True}, [-2, -1, 0], 5),
        ([1, 2, 7], {"overlong_penalty": True}, [-2, -1, 3], 10),
        ([1, 2, 3], {"whiten_rewards": True, "reward_weights": [5]}, [-1, 0, 1], 10),
        ([1, 2, 6], {"advantage_estimator": "rloo"}, [-3, -1.5, 4.5], 10),
    ],
)
def test_the_update_is_the_policy_gradient(rewards, changes, advantages, tokens):
    trainer, gradients = trainer_on_rows(rewards, grpo_norm_by_std=False, **changes)
    trainer.train()
    assert_gradient_of(weighted(advantages, tokens), gradients)


def test_a_reward_on_a_token_is_credited_to_it_and_to_those_before():
    rewards = [[0, 2, 0], [1, 0], [0, 0, 0, 0, 0]]
    trainer, gradients = trainer_on_rows(rewards, rlhf.REINFORCETrainer, gamma=0.5)
    trainer.train()  # the new critic's values are 0
    assert_gradient_of(
        weighted([torch.tensor([1.0, 2, 0]), torch.tensor([1.0, 0]), 0], 10), gradients
    )


@pytest.mark.parametrize(
    ("rewards", "changes"),
    [([None] * 3, {}), ([2, 2, 2], {"zero_variance_filter": True})],
)
def test_groups_that_are_left_out_give_no_gradient_of_any_kind(rewards, changes, caplog):
    trainer, gradients = trainer_on_rows(rewards, kl_coeff=0.1, entropy_coef=0.1, **changes)
    trainer.train()
    assert not any(gradient.any() for gradient in gradients.seen[0].values())
    assert "trained on nothing" in caplog.text


def test_vapo_adds_the_token_mean_of_correct_completions():
    gradients = []
    for coefficient in (0.0, 0.3):
        trainer, seen = trainer_on_rows(
            [1, 0, 1], rlhf.VAPOTrainer, critic_warmup_steps=0, positive_loss_coef=coefficient
        )
        trainer.train()
        gradients.append(seen.seen[0])
    seen.seen = [{name: gradients[1][name] - gradients[0][name] for name in gradients[0]}]
    assert_gradient_of(weighted([0.3, 0, 0.3], 8), seen)


def test_vapo_warms_up_its_critic_alone_and_warns_of_short_rows(caplog):
    trainer, gradients = trainer_on_rows(
        [1, 0, 1], rlhf.VAPOTrainer, critic_warmup_steps=20, max_steps=20, critic_learning_rate=1e-2
    )
    before = weights_of(trainer.model)
    history = trainer.train().history
    assert same_weights(weights_of(trainer.model), before) and not gradients.seen
    assert history[0]["value_loss"] == pytest.approx(0.8)  # 8 of 10 tokens have the return 1
    assert history[-1]["explained_variance"] > 0.3
    assert "Raise alpha" in caplog.text and "will not be trained" in caplog.text


@pytest.mark.parametrize(
    ("length", "alpha", "warns"), [(30, 0.05, True), (30, 0.5, False), (3, 0.9, False)]
)
def test_vapo_warns_when_a_reward_reaches_back_only_a_few_tokens(caplog, length, alpha, warns):
    config = small_run("vapo", alpha=alpha, max_steps=1, max_completion_length=32)["config"]
    trainer = rlhf.VAPOTrainer(
        make_model(),
        varied_reward,
        args=config,
        train_dataset=PROMPTS,
        processing_class=make_tokenizer(),
    )
    trainer.sampler = FixedSampler([[40] * (length - 1) + [EOS]])
    trainer.train()
    assert ("Raise alpha to 1" in caplog.text) == warns


def test_the_entropy_bonus_decays_to_its_final_value():
    trainer, gradients = trainer_on_rows(
        [0, 0, 0], entropy_coef=0.3, entropy_coef_final=0.1, max_steps=3, learning_rate=0
    )
    history = trainer.train().history
    model, prompt = make_model(), make_tokenizer()("Hi")["input_ids"]
    logits = torch.cat(
        [
            model(input_ids=torch.tensor([prompt + row])).logits[0, len(prompt) - 1 : -1]
            for row in ROWS
        ]
    )
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    assert [record["loss"] for record in history] == pytest.approx(
        [-weight * entropy.item() for weight in (0.3, 0.2, 0.1)], rel=1e-4
    )
    (-0.3 * entropy).backward()
    assert_close(
        gradients.seen[0]["lm_head.weight"], model.lm_head.weight.grad, atol=1e-5, rtol=1e-3
    )


def test_kl_in_the_reward_lowers_the_returns_and_adapts():
    settings = {
        "kl_coeff": 0.5,
        "use_kl_in_reward": True,
        "kl_estimator_type": "k2",
        "kl_target": 1e-9,
        "kl_horizon": 6,
        "learning_rate": 1e-2,
        "grpo_norm_by_std": False,
    }
    first, _ = trainer_on_rows([1, 2, 6], **settings)
    first.train()
    trainer, _ = trainer_on_rows([1, 2, 6], **settings, max_steps=3)
    history = trainer.train().history
    assert [record["kl_coeff"] for record in history] == pytest.approx([0.5, 0.45, 0.495])

    prompt = make_tokenizer()("Hi")["input_ids"]
    with torch.no_grad():
        kl = [
            (plain_log_probs(first.model, prompt, row) - plain_log_probs(make_model(), prompt, row))
            ** 2
            / 2
            for row in ROWS
        ]
    totals = torch.tensor([1, 2, 6]) - 0.45 * torch.stack([row.sum() for row in kl])
    assert history[1]["kl"] == pytest.approx(float(sum(row.mean() for row in kl) / 3), rel=1e-3)
    assert history[1]["loss"] == pytest.approx(
        -float((totals - totals.mean()) @ torch.tensor([3.0, 2, 5]) / 10), rel=1e-3
    )


def test_ppo_takes_every_row_once_an_epoch_and_clips_against_the_rollout_policy():
    trainer, gradients = trainer_on_rows(
        [1, 2, 6], rlhf.PPOTrainer, ppo_epochs=3, mini_batch_size=2, learning_rate=1e-2
    )
    (record,) = trainer.train().history
    assert len(gradients.seen) == 6
    assert record["clip_fraction"] > 0.2


def test_the_critic_is_a_second_adapter_on_the_same_weights():
    trainer = rlhf.PPOTrainer(
        make_model(),
        varied_reward,
        args=small_run("ppo")["config"],
        train_dataset=PROMPTS,
        processing_class=make_tokenizer(),
        peft_config=lora(),
    )
    trainer.train()
    policy, critic = (
        {
            weight.data_ptr(): weight
            for weight in trainer.train_state.learners[name].scorer.parameters()
        }
        for name in ("policy", "critic")
    )
    reference = {weight.data_ptr() for weight in trainer.reference.parameters()}
    frozen = {address for address, weight in critic.items() if not weight.requires_grad}
    assert frozen and frozen == policy.keys() & critic.keys() and frozen <= reference
    assert trainer.train_state.learners["critic"].scorer.plan.packed
    assert list(trainer.model.peft_config) == ["default"]


def test_passes_that_cannot_matter_do_not_run():
    def passes(rewards, **changes):
        model, calls = make_model(), []
        trainer, _ = trainer_on_rows(rewards, model=model, **changes)
        trainer.load()
        model.model.norm.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
        trainer.train()
        return calls

    assert passes([1, 2, 6]) == [True]
    assert passes([1, 1, 1]) == []
    assert passes([1, 2, 6], kl_coeff=0.1) == [False, True]
    assert passes([1, 2, 6], ppo_epochs=2) == [False, True, True]


def test_the_same_prompt_twice_is_two_groups_with_different_samples():
    seen = []

    def reward(completion_ids, completions):
        seen.extend(map(tuple, completion_ids))
        return [0, 0, 0, 1, 1, 1]

    orchestrator = rlhf.RLHFOrchestrator(make_model(), tokenizer=make_tokenizer())
    run = small_run("grpo", max_steps=1) | {"data": ["Same", "Same"], "reward_fn": reward}
    (record,) = orchestrator.run_policy_optimization(**run).history
    assert len(set(seen)) == 6
    assert (record["flat_group_share"], record["advantage_variance"]) == (1, 0)


def test_before_any_update_the_ratio_is_one_under_top_k_top_p_and_dropout():
    model = make_model(attention_dropout=0.5).train()
    orchestrator = rlhf.RLHFOrchestrator(
        model,
        tokenizer=make_tokenizer(),
        peft_config=lora(lora_dropout=0.5, init_lora_weights=False),
    )
    run = small_run(
        "grpo",
        temperature=0.6,
        top_k=9,
        top_p=0.7,
        ppo_epochs=2,
        learning_rate=0,
        clip_ratio=1e-4,
        gradient_checkpointing=True,
    )
    for record in orchestrator.run_policy_optimization(**run).history:
        assert record["sampler_gap"] < 1e-5 and record["kl"] < 1e-9 and record["clip_fraction"] == 0


def test_a_stale_sampler_trips_the_alarm(caplog):
    trainer = rlhf.GRPOTrainer(
        make_model(),
        varied_reward,
        args=small_run("grpo", learning_rate=0.05)["config"],
        train_dataset=PROMPTS,
        processing_class=make_tokenizer(),
    )
    trainer.sampler = copy.deepcopy(trainer.sampler)
    history = trainer.train().history
    assert history[0]["sampler_gap"] < 1e-5 < 0.1 < history[1]["sampler_gap"]
    assert "stale weights" in caplog.text


def test_k1_in_the_loss_is_warned_of(caplog):
    trainer_on_rows([0, 0, 0], kl_coeff=0.1, kl_estimator_type="k1")
    assert "averages to 0" in caplog.text


def sampled(rollouts, asked=None, **settings):
    """Each rollout is a string with a letter a group; capitals are groups that are not flat."""
    waiting = iter(rollouts)

    def roll_out(count):
        if asked is not None:
            asked.append(count)
        return [
            Group(
                Prompt([ord(name)]),
                [Completion([1], reward=0.0), Completion([1], reward=float(name.isupper()))],
            )
            for name in next(waiting)
        ]

    groups = sample_dynamically(roll_out, DynamicSampling(**settings), random.Random(0))
    return "".join(chr(group.prompt.ids[0]) for group in groups)


@pytest.mark.parametrize(
    ("rollouts", "settings", "counts"),
    [
        (["ABCd", "Ef"], {}, [None, 2]),  # 1 is missing, and 3 in 4 are kept
        (["abcd", "ABCd", "efg", "E"], {}, [None, None, 3, 4]),
        (["ABCd", "EFGH"], {"max_sample_batches": 2}, [None, None]),  # the last chance
        (["Abcd", "EFGH"], {"type": "replace"}, [None, None]),
    ],
)
def test_dynamic_sampling_asks_for_as_many_prompts_as_the_gap_needs(rollouts, settings, counts):
    asked = []
    assert len(sampled(rollouts, asked, **{"type": "filter"} | settings)) == 4
    assert asked == counts


def test_dynamic_sampling():
    assert sampled(["aBc"]) == "aBc"
    assert sampled(["aBc", "def", "GHI"], type="filter") == "BGH"
    assert sampled(["aBc", "def"], type="filter", max_sample_batches=2) == "B"
    assert sampled(["aBc"], type="replace") == "BBB"
    assert sampled(["aBcd", "EEfg"], type="replace") == "EEEE"
    with pytest.raises(rlhf.RLHFError, match="Every group was flat in 2 rollouts"):
        sampled(["ab", "cd"], type="filter", max_sample_batches=2)
