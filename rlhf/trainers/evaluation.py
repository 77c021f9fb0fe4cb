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
    others: Metrics = field(default_factory=dict)  # figures that are not means over prompts
    samples: list[dict[str, Any]] = field(default_factory=list)

    def estimate(self, name: str) -> Estimate:
        by_row = self.values[name]
        values = list(by_row.values())
        is_share = name.endswith(("accuracy", "_share")) or name.startswith("pass@")
        if (is_share and "/" not in name) or ("length" not in name and set(values) <= {0, 1}):
            return intervals.of_share(values)
        return intervals.of_mean(values, self._weights_of(list(by_row)))

    def gain_over(self, other: "Evaluation", name: str) -> Estimate | None:
        """Prompt by prompt, which cancels how hard each one is."""
        rows = [row for row in self.values[name] if row in other.values.get(name, ())]
        gains = [self.values[name][row] - other.values[name][row] for row in rows]
        return intervals.of_mean(gains, self._weights_of(rows)) if rows else None

    def _weights_of(self, rows: list[Hashable]) -> list[float] | None:
        return [self.weights[row] for row in rows] if self.weights else None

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
