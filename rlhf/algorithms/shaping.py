"""Changes to rewards, groups and minibatches that happen outside the estimators."""

import torch
from torch import Tensor

from rlhf.algorithms import masked


def overlong_penalty(lengths: Tensor, limit: int) -> Tensor:
    """DAPO's soft penalty: from 0 to -1 over the last fifth of the limit."""
    buffer = limit / 5
    return -((lengths - (limit - buffer)) / buffer).clamp(0, 1)


def linear_ramp(start: float, end: float, step: int, steps: int) -> float:
    """`start` at step 0 and `end` at the last of `steps`."""
    return start + (end - start) * min(step / max(steps - 1, 1), 1.0)


def prioritized_rows(
    advantages: Tensor, mask: Tensor, count: int, temperature: float, generator: torch.Generator
) -> list[int]:
    """ThinkRL's draw, with replacement, that favours rows with large advantages."""
    priority = masked.row_mean(advantages.abs(), mask) / max(0.01, temperature)
    draws = torch.multinomial(priority.softmax(0), count, replacement=True, generator=generator)
    return sorted(draws.tolist())


def kmeans_groups(
    embeddings: Tensor, clusters: int, max_distance: float, generator: torch.Generator
) -> Tensor:
    """ThinkRL's embedding groups: an id a prompt, shared by those close to one k-means centre."""
    count = len(embeddings)
    centres = embeddings[torch.randint(count, (1,), generator=generator)]
    while len(centres) < min(clusters, count):
        farthest = torch.cdist(embeddings, centres).min(1).values.argmax()
        centres = torch.cat([centres, embeddings[farthest, None]])
    for _ in range(25):
        nearest = torch.cdist(embeddings, centres).argmin(1)
        for cluster in nearest.unique():
            centres[cluster] = embeddings[nearest == cluster].mean(0)
    distance, nearest = torch.cdist(embeddings, centres).min(1)
    return torch.where(distance <= max_distance, count + nearest, torch.arange(count))
