"""The least time that this machine could take: the matrix products, each done once."""

import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import Workload
from rlhf.types import shared_length

Row = tuple[list[int], list[int]]  # a prompt and a completion


def _best_seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(20):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def measure_machine() -> dict[str, float]:
    """Float32 operations and bytes a second on the CPU, by the fastest kernel at hand."""
    left, right, large = torch.randn(1024, 1024), torch.randn(2048, 1024), torch.randn(2**27)
    products = [lambda: left @ right.t()]
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(right, len(left))
        products.append(
            lambda: torch.ops.mkldnn._linear_pointwise(left, packed, None, "none", [], "")
        )
    return {
        "operations": 2 * len(left) * right.numel() / min(map(_best_seconds, products)),
        "bytes": large.nbytes / _best_seconds(large.sum),
    }


def _distinct_tokens(sequences: list[list[int]]) -> int:
    ordered = sorted(sequences)
    return sum(
        len(one) - shared_length(before, one)
        for before, one in zip([[], *ordered], ordered, strict=False)
    )


def floor_seconds(
    work: Workload, steps: list[list[Row]], body: int, head: int, machine: dict[str, float]
) -> float:
    """`body` and `head` count weights. Attention, adapters and the optimizer are left out."""
    seconds_a_weight = 2 / machine["operations"]
    trained = 2 if work.with_lora else 3  # forward, backward, and the weights' own gradients

    def one_pass(rows: list[Row], with_head: bool = True) -> float:
        tokens = _distinct_tokens([prompt + reply[:-1] for prompt, reply in rows])
        scored = sum(len(reply) for _, reply in rows)
        return seconds_a_weight * (body * tokens + with_head * head * scored)

    total = 0.0
    for rows in steps:
        if work.method == "reward_model":
            total += trained * one_pass(rows, with_head=False)
            continue
        total += (1 + trained) * one_pass(rows)  # the reference too
        if work.method == "kto":
            rotated = zip(rows, rows[-1:] + rows[:-1], strict=True)
            total += 2 * one_pass([(row[0], other[1]) for row, other in rotated])
        if work.method == "ppo":  # the old policy, the old values, and training the critic
            total += one_pass(rows) + (1 + trained) * one_pass(rows, with_head=False)
        if work.is_online:
            total += seconds_a_weight * body * _distinct_tokens([prompt for prompt, _ in rows])
            for place in range(1, max(len(reply) for _, reply in rows)):
                live = sum(len(reply) > place for _, reply in rows)
                total += (body + head) * max(4 / machine["bytes"], live * seconds_a_weight)
    return total
