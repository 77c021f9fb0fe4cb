"""Held-out results: a value a prompt for each metric, and from those, means with intervals."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rlhf.reporting import intervals
from rlhf.reporting.intervals import Estimate
from rlhf.trainers.groups import reward_metrics
from rlhf.types import Group, Metrics

LOGGED_SAMPLES = 200

Values = dict[Hashable, float]  # by the row of the data that each came from


@dataclass
class Evaluation:
    values: dict[str, Values]
    weights: Values | None = None
    prompts: dict[Hashable, int] = field(default_factory=dict)  # a key for each row's
    others: Metrics = field(default_factory=dict)  # figures that are not means over prompts
    samples: list[dict[str, Any]] = field(default_factory=list)

    def estimate(self, name: str) -> Estimate:
        pooled = self._by_prompt(self.values[name])
        return (intervals.of_share if self._is_share(name) else intervals.of_mean)(*pooled)

    def gain_over(self, other: "Evaluation", name: str) -> Estimate | None:
        """Prompt by prompt, which cancels how hard each one is."""
        own, theirs = self.values[name], other.values.get(name, {})
        if not (gains := {row: own[row] - theirs[row] for row in own if row in theirs}):
            return None
        values, weights = self._by_prompt(gains)
        mean, low, high = gain = intervals.of_mean(values, weights)
        if low is None or high is None or not self._is_share(name):
            return gain
        least = 3 / len(values)  # equal gains on n prompts leave this much room for others
        return Estimate(mean, max(-1, min(low, mean - least)), min(1, max(high, mean + least)))

    def _is_share(self, name: str) -> bool:
        if name == "reward" or "/" in name:
            return set(self.values[name].values()) <= {0, 1}
        return name.endswith(("accuracy", "_share")) or name.startswith("pass@")

    def _by_prompt(self, by_row: Values) -> tuple[list[float], list[float]]:
        """Each prompt's mean and weight: its rows are not independent of each other."""
        pooled: dict[Hashable, list[tuple[float, float]]] = {}
        for row, value in by_row.items():
            weight = self.weights[row] if self.weights else 1.0
            pooled.setdefault(self.prompts.get(row, row), []).append((value, weight))
        weights = [sum(weight for _, weight in rows) for rows in pooled.values()]
        sums = [sum(value * weight for value, weight in rows) for rows in pooled.values()]
        return [total / weight for total, weight in zip(sums, weights, strict=True)], weights

    @property
    def metrics(self) -> Metrics:
        metrics: Metrics = {}
        for name in self.values:
            metrics |= self.estimate(name).as_metrics(name)
        return {f"eval_{name}": one for name, one in (metrics | self.others | metrics).items()}


def of_groups(groups: Sequence[Group], threshold: float | None) -> Evaluation:
    """With no threshold, there is an accuracy only if every reward is 0 or 1."""
    rewards = {one.reward for group in groups for one in group.completions} - {None}
    if threshold is None and rewards <= {0, 1}:
        threshold = 1.0
    values: dict[str, Values] = {}
    for group in groups:
        for name, value in _of_group(group, threshold).items():
            values.setdefault(name, {})[group.source_index] = value
    return Evaluation(values, others=reward_metrics(groups))


def _of_group(group: Group, threshold: float | None) -> Metrics:
    scores: dict[str, list[float]] = {}
    for one in group.completions:
        named = {
            "reward": one.reward,
            "accuracy": None if None in (threshold, one.reward) else one.reward >= threshold,  # type: ignore[operator]
            **{f"rewards/{name}": value for name, value in one.named_rewards.items()},
            **{f"metrics/{name}": value for name, value in one.named_metrics.items()},
            "completion_length": sum(one.mask),
            "truncated_share": one.truncated,
        }
        for name, value in named.items():
            if value is not None:
                scores.setdefault(name, []).append(value)
    means = {name: fmean(values) for name, values in scores.items()}
    size = len(group.completions)
    if "accuracy" in scores and size > 1:
        for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
            means[f"pass@{k}"] = intervals.pass_at(k, size, int(sum(scores["accuracy"])))
    return means
