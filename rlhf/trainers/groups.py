"""What is done with, and said about, a step's rewarded groups."""

import random
from collections.abc import Callable, Sequence
from statistics import fmean, pstdev

from rlhf.algorithms.masked import FLAT_RANGE
from rlhf.config.online import DynamicSampling
from rlhf.errors import TrainingError
from rlhf.types import Group, Metrics


def is_flat(group: Group) -> bool:
    """Judged on the task's rewards, before any length or KL shaping."""
    rewards = [one.reward for one in group.completions if one.reward is not None]
    return not rewards or max(rewards) - min(rewards) <= FLAT_RANGE


def sample_dynamically(
    roll_out: Callable[[], list[Group]], settings: DynamicSampling, lots: random.Random
) -> list[Group]:
    """A batch of groups. `roll_out` takes new prompts each time."""
    groups = roll_out()
    if settings.type is None:
        return groups
    wanted = len(groups)
    kept: list[Group] = []
    for attempt in range(settings.max_sample_batches):
        groups = roll_out() if attempt else groups
        varied = [group for group in groups if not is_flat(group)]
        if settings.type == "replace" and len(varied) > settings.min_replace_ratio * len(groups):
            return [lots.choice(varied) if is_flat(group) else group for group in groups]
        kept = (kept + varied)[:wanted]
        if settings.type == "filter" and len(kept) == wanted:
            break
    if not kept:
        rewards = {one.reward for group in groups for one in group.completions}
        same = f" (the last were all {rewards.pop()})" if len(rewards) == 1 else ""
        raise TrainingError(
            f"Every group was flat in {settings.max_sample_batches} rollouts{same}: a prompt's "
            "samples all got the same reward, so there is nothing to learn from. The task may be "
            "solved, or too hard, or the reward wrong. A larger group_size or temperature helps."
        )
    return kept


def reward_metrics(groups: Sequence[Group]) -> Metrics:
    completions = [one for group in groups for one in group.completions]
    rewards = [one.reward for one in completions if one.reward is not None]
    metrics = {
        "reward": fmean(rewards) if rewards else float("nan"),
        "reward_std": pstdev(rewards) if rewards else 0.0,
        "completion_length": fmean(sum(one.mask) for one in completions),
        "truncated_share": fmean(one.truncated for one in completions),
    }
    if len(rewards) < len(completions):
        metrics["unrewarded"] = len(completions) - len(rewards)
    for name in dict.fromkeys(name for one in completions for name in one.named_rewards):
        scores = [one.named_rewards.get(name) for one in completions]
        if applied := [score for score in scores if score is not None]:
            metrics[f"rewards/{name}"] = fmean(applied)
        if len(applied) < len(scores):
            metrics[f"rewards/{name}/none"] = len(scores) - len(applied)
    return metrics


def sampling_metrics(groups: Sequence[Group]) -> Metrics:
    metrics = {}
    if any(len(group.completions) > 1 for group in groups):
        metrics["flat_group_share"] = fmean(map(is_flat, groups))
    if turns := [one.turns for group in groups for one in group.completions if one.turns]:
        metrics["turns"] = fmean(turns)
    measured = [one for group in groups for one in group.completions if one.entropy is not None]
    if measured:
        lengths = [sum(one.mask) for one in measured]
        metrics["entropy"] = fmean([one.entropy or 0.0 for one in measured], lengths)
    return metrics
