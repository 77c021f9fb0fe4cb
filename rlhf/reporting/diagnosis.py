"""Signs of trouble in a run's metrics, each in plain words and with the field to change."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from rlhf.config.base import TrainingConfig
from rlhf.config.offline import DPOConfig
from rlhf.config.online import DistillationConfig, OnlineConfig, OnlineDPOConfig
from rlhf.reporting.intervals import Estimate

Record = Mapping[str, Any]

_WINDOW = 10  # steps; a single step is too noisy to judge


@dataclass
class Trace:
    """A run so far: a record a step, a record an evaluation, and its config."""

    history: Sequence[Record]
    evaluations: Sequence[Record]
    config: TrainingConfig

    def recent(self, name: str, steps: int = _WINDOW) -> float:
        """Return the metric's mean over the last steps.

        Until the run is long enough to judge, this is NaN, for which no comparison holds.
        """
        return _mean(self.history[-steps:], name) if len(self.history) >= _WINDOW else math.nan

    def early(self, name: str) -> float:
        """Return the metric's mean over the run's first steps."""
        return _mean(self.history[: _WINDOW // 2], name)

    def remedy(self, usual: str) -> str:
        """Return the fields that hold the policy back. Online DPO has only beta for that."""
        return "beta" if isinstance(self.config, OnlineDPOConfig) else usual


def _mean(records: Sequence[Record], name: str) -> float:
    values = [record[name] for record in records if record.get(name) is not None]
    return fmean(values) if values else math.nan


def flat_groups(trace: Trace) -> str | None:
    """Return a warning if nearly every group's samples get the same reward."""
    share = trace.recent("flat_group_share")
    if not share > 0.9 or isinstance(trace.config, DistillationConfig):  # its teacher still teaches
        return None
    return (
        f"Nearly all groups are flat ({share:.0%}): a prompt's samples get the same reward, so "
        "they teach nothing. The task is solved, too hard or wrongly rewarded. Raise group_size "
        "or temperature, or set dynamic_sampling='filter'."
    )


def cut_off(trace: Trace) -> str | None:
    """Return a warning if most completions reach the length limit, and at once if nearly all do.

    A model often learns to finish within a few steps, so a smaller share has to last.
    """
    share = _mean(trace.history[-3:], "truncated_share")
    if not (share > 0.8 or (share > 0.5 and trace.recent("truncated_share") > 0.5)):
        return None
    return (
        f"Most completions are cut off ({share:.0%}), so the reward sees unfinished text. Unless "
        "that is meant, raise max_completion_length."
    )


def falling_reward(trace: Trace) -> str | None:
    """Return a warning if the training reward is far below its earlier best."""
    if getattr(trace.config, "prompt_order", None) == "pass_rate":  # it seeks a reward of one half
        return None
    rewards = [record["reward"] for record in trace.history if record.get("reward") is not None]
    if len(rewards) < 2 * _WINDOW or not all(map(math.isfinite, rewards)):
        return None
    # The first steps count on their own too, since a model can be ruined within one window.
    earlier = [(0, _WINDOW // 2)]
    earlier += [(at, at + _WINDOW) for at in range(0, len(rewards) - 2 * _WINDOW + 1, _WINDOW)]
    best, since = max((fmean(rewards[start:end]), start) for start, end in earlier)
    # Neighbouring steps give the noise, since a standard deviation would count the fall itself.
    changes = [b - a for a, b in pairwise(rewards[since:])]
    noise, now = math.hypot(*changes) / math.sqrt(2 * len(changes)), fmean(rewards[-_WINDOW:])
    if best - now <= 3 * noise + 1e-6:  # far beyond 95%, since this is asked at every step
        return None
    return (
        f"The training reward is falling, from {best:.3g} to {now:.3g}. Unless the prompts get "
        "harder, the updates are harming the model. Try a third of the learning_rate."
    )


def entropy_collapse(trace: Trace) -> str | None:
    """Return a warning if the entropy has fallen to nearly 0."""
    early, now = trace.early("entropy"), trace.recent("entropy", 5)
    if not (now < 0.02 and now < early / 10):
        return None
    return (
        f"Entropy is collapsing, from {early:.2g} to {now:.2g} a token: the model has stopped "
        f"exploring. Lower learning_rate, or raise {trace.remedy('entropy_coef or eps_clip_high')}."
    )


def kl_runaway(trace: Trace) -> str | None:
    """Return a warning if an online run's KL to the reference is large and rising."""
    now = trace.recent("kl", 3)
    is_online = isinstance(trace.config, OnlineConfig)
    if not (is_online and now > 1 and now > 1.25 * trace.recent("kl")):
        return None
    return (
        f"The KL is running away, at {now:.2g} a token and rising: the model is leaving its "
        f"starting point fast. Raise {trace.remedy('kl_coeff, set kl_target')}, or lower "
        "learning_rate."
    )


def overfitting(trace: Trace) -> str | None:
    """Return a warning if the held-out reward falls while the training reward rises."""
    scored = [record for record in trace.evaluations if record.get("eval_reward") is not None]
    if len(scored) < 2 or scored[-1]["step"] != trace.history[-1]["step"]:
        return None
    best = max(scored[:-1], key=lambda record: record["eval_reward"])
    peak, now = Estimate.read(best, "eval_reward"), scored[-1]["eval_reward"]
    start = max(0, best["step"] - 5)
    gain = trace.recent("reward", 5) - _mean(trace.history[start : start + 5], "reward")
    if not (gain > 0 and peak.low is not None and now < peak.low):
        return None
    return (
        f"The training reward rises while the held-out reward falls, from {peak.mean:.3g} at step "
        f"{best['step']} to {now:.3g}: the model is fitting its prompts, or gaming the reward. "
        f"Raise {trace.remedy('kl_coeff')}, or set early_stopping_patience and "
        "load_best_model_at_end."
    )


def length_explosion(trace: Trace) -> str | None:
    """Return a warning if completions have more than doubled in length."""
    early, now = trace.early("completion_length"), trace.recent("completion_length", 5)
    if not now > max(2 * early, early + 16):
        return None
    return (
        f"Length is exploding, from {early:.0f} to {now:.0f} tokens. If the samples are padded "
        f"rather than better, set overlong_penalty=True or raise {trace.remedy('kl_coeff')}."
    )


def blind_critic(trace: Trace) -> str | None:
    """Return a warning if the critic explains almost none of the returns' variance."""
    explained = trace.recent("explained_variance")
    if not (len(trace.history) >= 3 * _WINDOW and explained < 0.05):
        return None
    field = {"vapo": "alpha", "gae": "lam"}.get(getattr(trace.config, "advantage_estimator", ""))
    return (
        f"The critic explains nothing ({explained:.0%} of the returns' variance), so it is no "
        "better a baseline than the mean. Raise critic_learning_rate or critic_warmup_steps."
        + (f" A higher {field} relies on the critic less." if field else "")
    )


def chosen_falling(trace: Trace) -> str | None:
    """Return a warning if DPO has made the chosen replies much less likely."""
    if not isinstance(trace.config, DPOConfig):  # only DPO's rewards are log-ratios
        return None
    drop = -trace.recent("chosen_reward") / trace.config.beta
    if not drop > (0.5 if trace.config.length_normalize else 10):
        return None
    return (
        f"DPO is pushing the chosen answers down too, by {drop:.3g} in log-probability: the model "
        "is moving away from both sides of its pairs. Lower learning_rate or raise beta, or run "
        "SFT on the chosen answers first."
    )


# A check's name is stored in warnings.jsonl, so that a resumed run does not warn again.
_CHECKS: tuple[Callable[[Trace], str | None], ...] = (
    flat_groups,
    cut_off,
    falling_reward,
    entropy_collapse,
    kl_runaway,
    overfitting,
    length_explosion,
    blind_critic,
    chosen_falling,
)


def diagnose(trace: Trace) -> Iterator[tuple[str, str]]:
    """Yield the name and the warning of each check that fails at the last step."""
    return ((check.__name__, message) for check in _CHECKS if (message := check(trace)))
