"""What a policy has gained in reward, against how far it has moved from its start.

Replies and their KL come from plain transformers and peft, so they do not rest on rlhf's sampler.
"""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf.reporting.intervals import Estimate, of_mean
from rlhf.rewards import ClassifierReward
from study.tables import markdown

MAX_COMPLETION_LENGTH = 48
Replies = list[dict[str, Any]]


class Point(NamedTuple):
    """One checkpoint's replies to the held-out prompts."""

    method: str
    step: int
    replies: Replies

    def mean(self, key: str) -> float:
        """Return the mean of a figure over the replies."""
        return fmean(reply[key] for reply in self.replies)

    def gain(self, key: str, start: "Point") -> Estimate:
        """Return how much a score has risen since the start, taken prompt by prompt."""
        pairs = zip(self.replies, start.replies, strict=True)
        return of_mean([now[key] - before[key] for now, before in pairs])


@torch.no_grad()
def scored_replies(
    start: Path, adapter: Path | None, prompts: list[str], rewards: Mapping[str, ClassifierReward]
) -> Replies:
    """Sample a reply to each prompt at temperature 1, and return it with its KL and its scores.

    A reply's KL is the exact divergence from the start at each of its tokens, summed.
    """
    tokenizer = AutoTokenizer.from_pretrained(start, padding_side="left")
    reference, policy = (
        AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32) for _ in range(2)
    )
    if adapter:
        policy = PeftModel.from_pretrained(policy, adapter).merge_and_unload()
    # A model's own generation config may cut the distribution, which the KL assumes is whole.
    plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    plain |= {"repetition_penalty": 1.0, "eos_token_id": tokenizer.eos_token_id}
    inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    torch.manual_seed(0)
    sampled = policy.generate(
        **inputs,
        **plain,
        max_new_tokens=MAX_COMPLETION_LENGTH,
        output_logits=True,
        return_dict_in_generate=True,
    )
    replies, width = [], inputs["input_ids"].shape[1]
    for row, prompt in enumerate(prompts):
        ids = sampled.sequences[row, width:].tolist()
        has_ended = tokenizer.eos_token_id in ids
        ids = ids[: ids.index(tokenizer.eos_token_id) + 1] if has_ended else ids
        context = torch.tensor([tokenizer(prompt)["input_ids"] + ids[:-1]])
        before = reference(context, logits_to_keep=len(ids)).logits[0].log_softmax(-1)
        now = torch.stack([step[row] for step in sampled.logits[: len(ids)]]).log_softmax(-1)
        reply = {"prompt": prompt, "completion": tokenizer.decode(ids, skip_special_tokens=True)}
        kl = (now.exp() * (now - before)).sum().item()
        replies.append(reply | {"kl": kl, "tokens": len(ids), "truncated": not has_ended})
    for name, reward in rewards.items():
        scores = reward(prompts, [reply["completion"] for reply in replies])
        replies = [reply | {name: score} for reply, score in zip(replies, scores, strict=True)]
    return replies


def table(points: list[Point]) -> str:
    """Return a Markdown table of each checkpoint. The first point is the start."""
    rows = [["Method", "Steps", "KL", "Gain in reward", "Gain by the judge", "Tokens", "Cut off"]]
    for point in points:
        gains = [point.gain(key, points[0]) for key in ("reward", "judge")]
        rows.append(
            [
                f"`{point.method}`",
                str(point.step),
                f"{abs(point.mean('kl')):.1f}",
                *(_signed(gain) if point.step else "" for gain in gains),
                f"{point.mean('tokens'):.0f}",
                f"{point.mean('truncated'):.0%}",
            ]
        )
    return markdown(rows)


def _signed(gain: Estimate) -> str:
    bounds = "" if gain.low is None else f" ({gain.low:+.2f} to {gain.high:+.2f})"
    return f"{gain.mean:+.2f}{bounds}"


def draw(points: list[Point], path: Path) -> None:
    """Save a chart of each method's gains against its KL."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, start = figure.subplots(), points[0]
    for method in dict.fromkeys(point.method for point in points[1:]):
        own = [start, *(point for point in points if point.method == method)]
        kls = [point.mean("kl") for point in own]
        judged = [point.gain("judge", start) for point in own]
        errors = [gain.mean - gain.low if gain.low is not None else 0 for gain in judged]
        means = [gain.mean for gain in judged]
        line, *_ = axes.errorbar(kls, means, errors, fmt="o-", label=f"{method}, by the judge")
        means = [point.gain("reward", start).mean for point in own]
        axes.plot(kls, means, "--", color=line.get_color(), label=f"{method}, by PPO's reward")
    axes.set(xlabel="KL from the SFT model, in nats per reply", ylabel="Gain in score")
    axes.legend()
    figure.savefig(path, dpi=110)
